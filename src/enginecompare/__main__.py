from enginecompare.cli.main import main

main()
