from qkov.cli.app import main

main()
