from hlopass.cli import main

main()
