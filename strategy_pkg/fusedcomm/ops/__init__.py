"""Named, asynchronous collectives, which ranks may submit in any order."""
