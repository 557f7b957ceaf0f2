"""How a test tells a stand-in in a container to go wrong: by a file in the Hub repository that is mounted there."""


def fault_file(repository):
    return repository / "standin-fault"


def fault_in(repository):
    return fault_file(repository).read_text() if fault_file(repository).exists() else None
