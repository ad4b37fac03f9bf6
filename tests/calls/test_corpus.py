"""A few batches of each dataset of the corpus, against torch's. It needs no network."""

import pytest

import shim
from benchmarks import photographs
from benchmarks.corpus import measure, media, rows

CASES = media.CASES | rows.CASES
BATCHES = 2


def small_tokenizer(name, **settings):
    import tokenizers
    import transformers

    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(rows.prose()[:2000], vocab_size=400, special_tokens=["<end>"])
    special = {"bos_token": "<end>", "eos_token": "<end>", "pad_token": "<end>"}
    core = tokenizers.Tokenizer.from_str(core.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **settings)


@pytest.mark.filterwarnings("error:A fast path gave")
@pytest.mark.parametrize("name", CASES)
def test_its_batches_and_draws_are_torchs(name, always_quicker, monkeypatch, tmp_path):
    monkeypatch.setenv("PHOTOS", photographs.generated(8))
    monkeypatch.setattr(rows, "load_tokenizer", small_tokenizer)
    try:
        theirs, ours = (measure.loader_of(CASES[name], str(tmp_path)) for _ in range(2))
    except ImportError as error:
        pytest.skip(str(error))
    ours = shim.adopt(ours, backend="cpu")
    for number in range(2):
        got, expected = (measure.run_epoch(loader, number, BATCHES) for loader in (ours, theirs))
        assert got[1:] == expected[1:]
