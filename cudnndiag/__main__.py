from cudnndiag.cli.entry import main

main()
