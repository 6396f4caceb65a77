"""What `msa-dist doctor` checks."""
