from xce.cli import main

main()
