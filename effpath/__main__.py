from effpath.cli import main

main(prog_name="effpath")
