"""`msa-dist search-share`."""

from msa_dist.evaluate.options import SearchOptions, parse_options


def main(argv: list[str]) -> None:
    description = (
        "Finds an IndexShare pattern, by turning F into S wherever the loss on the data rises least."
    )
    options = parse_options(SearchOptions, "search-share", description, argv)

    from msa_dist.evaluate.search import search_share

    search_share(options)
