from cudnndiag.cli.main import main

main()
