from msa_dist.cli import main

main()
