from echodraft.cli.main import main

main()
