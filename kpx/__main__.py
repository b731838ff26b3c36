from kpx.cli.main import main

main()
