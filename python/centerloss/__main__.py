from centerloss.cli import main

main()
