from topocomm.cli import main

main()
