"""Back ends that put frontends into the kernel, and the netlink they share."""
