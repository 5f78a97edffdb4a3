from hookpatch.cli import main

main()
