from jiuzhang_cli.cli.main import main

main()
