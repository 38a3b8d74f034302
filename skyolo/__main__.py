from skyolo.cli.main import main

main()
