"""MSA inside other libraries. Each part imports its library only when it is used."""
