"""The node's rules as the kernel's own tools list them, without what depends on their history."""

import re
from collections import Counter

from e2e.lab.host import Host

_BLOCK = re.compile(r"^\t(\w+ \S+) \{\n(.*?)^\t\}", re.MULTILINE | re.DOTALL)
_ELEMENTS = re.compile(r"elements = \{(.*)\}", re.DOTALL)


def kernel_state(node: Host, mode: str) -> Counter[str]:
    facts = Counter(_table(node, "ip") + _table(node, "ip6"))
    if mode == "ipvs":
        servers = node.run("ipvsadm", "--save", "--numeric").stdout.splitlines()
        facts.update(line for line in servers if " -w 0" not in line)  # weight 0 is a server that drains
        facts.update(
            re.findall(r"inet6? (?!fe80)\S+", node.run("ip", "address", "show", "kube-ipvs0").stdout)
        )
    return facts


def _table(node: Host, family: str) -> list[str]:
    """One fact for each set, chain and element."""
    text = node.run("nft", "--stateless", "list", "table", family, "kpx").stdout
    [generation] = re.findall(r"generation=(\d+)", text)
    text = re.sub(rf"(?<=[\s@])([a-z][^\s:]*)\.{generation}(?=[\s,])", r"\1", text)
    text = re.sub(r' comment "[0-9a-f]{8}"$', "", text, flags=re.MULTILINE)  # digests cover the generation
    facts = []
    for name, body in _BLOCK.findall(text):
        if name == "chain about" or not body.strip():  # the marker, and emptied chains that await deletion
            continue
        found = None if name.startswith("chain") else _ELEMENTS.search(body)
        facts.append(f"{family} {name}: {' '.join((body.replace(found[0], '') if found else body).split())}")
        if found and not name.startswith("set pin-"):
            # Which endpoint has which slot depends on the order in which they came.
            elements = re.sub(r" \. \d+ : ", " : ", found[1]) if "-endpoints" in name else found[1]
            facts += [f"{family} {name} has {element.strip()}" for element in elements.split(",")]
    return facts
