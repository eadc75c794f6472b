from windward.cli import main

main()
