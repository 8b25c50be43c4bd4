"""Under the real torchrun, across two hosts. long_checks.py has more of the kind."""

from support.torchruns import same_bits_as_under_horosignrun


def test_the_language_model_ends_with_the_bits_of_horosignrun(hosts, tmp_path):
    same_bits_as_under_horosignrun(hosts, tmp_path, ranks_each=1, steps=5)
