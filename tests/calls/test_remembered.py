"""Remembered calls. Every dataset here draws, so no whole sample is held."""

import io
import os
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, PngImagePlugin
from torch.utils.data import DataLoader

from shim.caching import files
from shim.calls.remembered import memo
from shim.reporting import figures
from tests.calls.support import described
from tests.fastpaths.images.support import noise, picture
from tests.support import Calls, Stream, make, seed_all

need = pytest.importorskip
ROWS = 4
pytestmark = pytest.mark.filterwarnings("error:The cache is off")


@pytest.fixture(autouse=True)
def one_audit_an_epoch(monkeypatch):
    monkeypatch.setattr(memo, "_AUDIT_SHARE", 1e-9)


def hits(loader):
    return figures.as_data(loader.stats)["cache_hits"]


def outcomes(loader, epochs=1):
    seed_all(0)
    seen = []
    for _ in range(epochs):
        batches = iter(loader)
        for _ in range(len(loader)):
            try:
                seen.append(next(batches))
            except Exception as error:
                seen.append(type(error))
    return seen


def drawing(read):
    return Calls(ROWS, lambda index: (described(read(index)), random.random()))


def compare(read, epochs=3, **options):
    """Return a loader whose rows and errors have equalled those of torch's."""
    dataset = drawing(read)
    loader = make(dataset, None, options={"cache": True, **options})
    assert outcomes(loader, epochs) == outcomes(DataLoader(dataset, None), epochs)
    return loader


def wave(seed):
    return noise(4000, 2, seed=seed).astype(np.int16) * 100


def write_wave(path, seed):
    need("scipy.io.wavfile").write(path, 8000, wave(seed))


def write_hdf5(path, seed):
    with need("h5py").File(path, "w") as file:
        file.create_dataset("x", data=noise(5, 6, seed=seed), compression="gzip")


def read_hdf5(path):
    with need("h5py").File(path) as file:
        return file["x"][1:3, [0, 4]], file["x"][np.int64(2)], file["x"][0, 0]


def write_zarr(path, seed):
    array = need("zarr", "3").open_array(path, mode="a", shape=(5, 6), chunks=(2, 2), dtype="u1")
    array[:] = noise(5, 6, seed=seed)


def read_zarr(path):
    array = need("zarr").open_array(path, mode="r")
    return array[1], array.oindex[[0, 3], 2:], array[...]


def write_volume(path, seed):
    nibabel = need("nibabel")
    nibabel.save(nibabel.Nifti1Image(noise(4, 5, 6, seed=seed), np.diag([2, 3, 4, 1])), path)


def read_with_nibabel(path):
    image = need("nibabel").load(path)
    return image.get_fdata(), image.dataobj[..., 2]


def read_with_itk(path):
    itk = need("SimpleITK")
    image = itk.ReadImage(path)
    metadata = {name: image.GetMetaData(name) for name in image.GetMetaDataKeys()}
    place = image.GetOrigin(), image.GetSpacing(), image.GetDirection()
    return itk.GetArrayFromImage(image), place, metadata, image.GetPixelID()


def write_picture(path, seed):
    picture(seed=seed).save(path)


def read_member(path):
    with np.load(path) as archive:
        return archive["a"], archive["b"]


def with_torchvision(path):
    from torchvision.io import decode_jpeg, read_file, read_image

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return read_image(str(path)), decode_jpeg(read_file(str(path)))


def need_ffmpeg(path):
    try:
        need("torchcodec.decoders").AudioDecoder(path)
    except (RuntimeError, OSError):
        pytest.skip("torchcodec finds no FFmpeg")


def with_torchaudio(path):
    need_ffmpeg(path)
    return need("torchaudio").load(path)


READERS = {
    "Pillow": (".jpg", write_picture, lambda path: Image.open(path).convert("RGB")),
    "Pillow, from memory": (
        ".png",
        write_picture,
        lambda path: np.array(Image.open(io.BytesIO(path.read_bytes()))),
    ),
    "imread": (".jpg", write_picture, lambda path: need("cv2").imread(str(path), 0)),
    "imdecode": (
        ".png",
        write_picture,
        lambda path: need("cv2").imdecode(np.fromfile(path, "u1"), 1),
    ),
    "torchvision": (".jpg", write_picture, with_torchvision),
    "soundfile": (".wav", write_wave, lambda path: need("soundfile").read(path, dtype="float32")),
    "scipy": (".wav", write_wave, lambda path: need("scipy.io.wavfile").read(path)),
    "librosa": (".wav", write_wave, lambda path: need("librosa").load(path, sr=4000)),
    "torchaudio": (".wav", write_wave, with_torchaudio),
    "npy": (
        ".npy",
        lambda path, seed: np.save(path, noise(4, 5, seed=seed).T),
        lambda p: np.load(p),
    ),
    "npz": (".npz", lambda p, seed: np.savez(p, a=noise(3, seed=seed), b=seed), read_member),
    "text": (
        ".txt",
        lambda p, seed: np.savetxt(p, wave(seed)),
        lambda p: np.loadtxt(p, np.float32),
    ),
    "torch": (
        ".pt",
        lambda path, seed: torch.save({"x": torch.full((3, 2), seed).T, "n": [seed, "a"]}, path),
        lambda path: torch.load(path, map_location="cpu"),
    ),
    "h5py": (".h5", write_hdf5, read_hdf5),
    "zarr": (".zarr", write_zarr, read_zarr),
    "nibabel": (".nii.gz", write_volume, read_with_nibabel),
    "SimpleITK": (".nii.gz", write_volume, read_with_itk),
}


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_a_reader_is_remembered_until_its_file_changes(
    name, is_on_disk, tmp_path, keeps_everything
):
    suffix, write, read = READERS[name]
    paths = [tmp_path / f"{index}{suffix}" for index in range(ROWS)]
    for seed, path in enumerate(paths):
        write(path, seed)
    read(paths[0])
    options = {"cache_dir": tmp_path / "cache"} if is_on_disk else {}
    loader = compare(lambda index: read(paths[index]), **options)
    assert hits(loader) >= 2 * ROWS
    time.sleep(0.02)  # A file's time must advance, which the fixture does not wait for.
    write(paths[2], 9)
    assert outcomes(loader, 2) == outcomes(DataLoader(loader.dataset, None), 2)


def with_late_text(file):
    """A PNG whose comment comes after its pixels, so that only loading finds it."""
    picture().save(whole := io.BytesIO(), "PNG")
    file.write(whole.getvalue()[:-12])
    PngImagePlugin.putchunk(file, b"tEXt", b"comment\0late")
    file.write(whole.getvalue()[-12:])


FILES = {
    **{
        f"PNG {mode}": lambda file, mode=mode: picture(mode=mode).save(file, "PNG")
        for mode in ("1", "L", "LA", "P", "RGBA")
    },
    **{
        f"JPEG {mode}": lambda file, mode=mode: picture(mode=mode).save(file, "JPEG")
        for mode in ("L", "CMYK")
    },
    "16 bits": lambda file: Image.fromarray(noise(9, 9).astype("u2") * 200).save(file, "PNG"),
    "transparent": lambda file: picture(mode="P").save(file, "PNG", transparency=3),
    "progressive": lambda file: picture().save(file, "JPEG", progressive=True),
    "late text": with_late_text,
}


@pytest.mark.parametrize("name", FILES)
def test_a_remembered_image_is_as_if_it_had_been_loaded(name, tmp_path, keeps_everything):
    with open(path := tmp_path / "image", "wb") as file:
        FILES[name](file)

    def read(index):
        with Image.open(path) as image:
            if index % 2:
                image.draft("L", (10, 10))
            image.load()
            state = image.fp, image.tile, image.readonly, image.getpalette()
        image.putpixel((0, 0), image.getpixel((1, 1)))
        return image, image.convert("RGBA"), state

    assert hits(compare(read)) >= 2 * ROWS


@pytest.mark.parametrize("forgives", [False, True])
def test_a_cut_file_gives_its_error_unless_pillow_forgives(
    tmp_path, monkeypatch, forgives, keeps_everything
):
    picture().save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:-300])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", forgives)
    loader = compare(lambda index: Image.open(path).convert("L"))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", not forgives)
    assert outcomes(loader) == outcomes(DataLoader(loader.dataset, None))


def test_what_a_copy_would_lose_is_read_anew(tmp_path, keeps_everything):
    whole = torch.arange(6)
    torch.save([whole, whole[2:]], tmp_path / "views.pt")
    torch.save(torch.ones(2, requires_grad=True), tmp_path / "grad.pt")
    np.save(tmp_path / "mapped.npy", noise(5))
    np.save(tmp_path / "text.npy", np.array(["a"]))

    def read(index):
        first, second = torch.load(tmp_path / "views.pt")
        first += 1
        mapped = type(np.load(tmp_path / "mapped.npy", mmap_mode="r"))
        return second, torch.load(tmp_path / "grad.pt"), mapped, np.load(tmp_path / "text.npy")

    assert hits(compare(read)) == 0


def test_a_hit_is_a_copy(tmp_path, keeps_everything):
    np.save(path := tmp_path / "x.npy", np.zeros(5))

    def read(index):
        array = np.load(path)
        array += 1
        return array

    assert hits(compare(read))


def test_a_calls_warning_comes_every_time(tmp_path, keeps_everything):
    (path := tmp_path / "blank line.txt").write_text("1\n\n2\n")
    loader = make(
        drawing(lambda index: np.loadtxt(path, max_rows=2)), None, options={"cache": True}
    )
    with pytest.warns(UserWarning, match="contained no data") as caught:
        outcomes(loader, 3)
    assert len(caught) == 3 * ROWS


def test_a_file_that_is_rewritten_at_once_is_never_stale(tmp_path):
    def read(index):
        (path := tmp_path / "scratch.txt").write_text(f"{random.randrange(10)}\n" * 2000)
        return np.loadtxt(path)

    compare(read, 10)


def test_a_file_that_is_replaced_with_its_size_and_time_is_read_again(tmp_path, keeps_everything):
    (path := tmp_path / "x.txt").write_text("1")
    loader = compare(lambda index: np.loadtxt(path))
    time.sleep(0.02)
    before = path.stat()
    path.write_text("2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert outcomes(loader) == outcomes(DataLoader(loader.dataset, None))


def test_a_wrong_entry_is_found_in_the_next_epoch(tmp_path, monkeypatch, keeps_everything):
    (path := tmp_path / "x.txt").write_text("1")
    status = path.stat()
    monkeypatch.setattr(files, "_stat", lambda file: status)
    loader = compare(lambda index: np.loadtxt(path))
    path.write_text("2")
    with pytest.warns(match="The cache is off, since a result of numpy.loadtxt was not the same"):
        assert outcomes(loader) == outcomes(DataLoader(loader.dataset, None))


def slow_text(folder):
    """Parsing it takes long enough for a real clock to keep it."""
    for index in range(ROWS):
        np.savetxt(folder / f"{index}.txt", np.full(20_000, index))
    time.sleep(0.05)
    return TextFiles(folder)


class TextFiles:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, index):
        return np.loadtxt(self.folder / f"{index}.txt")[0] + 0 * random.random()

    def collate(self, indices):
        return list(map(self, indices))


@pytest.mark.parametrize("method", [None, "fork", "forkserver", "spawn"])
def test_workers_share_what_streams_and_collate_fns_have_read(tmp_path, method):
    read = slow_text(tmp_path)
    workers = {"num_workers": 2, "multiprocessing_context": method} if method else {}
    cases = [(Stream(ROWS, read), list), (Stream(ROWS), read.collate), (range(ROWS), read.collate)]
    for dataset, collate_fn in cases[:1] if method == "spawn" else cases:
        loader = make(dataset, 1, collate_fn=collate_fn, options={"cache": True}, **workers)
        assert sorted(loader) == sorted(loader) == [[index] for index in range(ROWS)]
        assert f"cached arrays: {ROWS} hits of {2 * ROWS}" in loader.report()


def test_what_is_cheaper_than_a_hit_is_not_kept(tmp_path, monkeypatch):
    np.save(path := tmp_path / "x.npy", np.zeros(1 << 20))
    time.sleep(0.05)
    monkeypatch.setattr(memo, "perf_counter", lambda: 0.0)
    dataset = Calls(130, lambda i: (np.load(path)[0], type(np), random.random()))
    loader = make(dataset, None, options={"cache": True, "fast_paths": False})
    assert [kind is type(os) for _, kind, _ in loader][-1]
    assert "it holds nothing" in loader.report()


@pytest.fixture
def tokenizer():
    tokenizers = need("tokenizers")
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["?", "_"], show_progress=False)
    core.train_from_iterator(["the quick brown fox jumps over the lazy dog"], trainer)
    return need("transformers").PreTrainedTokenizerFast(tokenizer_object=core, pad_token="_")


TEXTS = ["the fox", "The quick brown dog jumps over the fox", "", "lazy dogs"]
USES = {
    "one text": lambda tokenizer, i: tokenizer(TEXTS[i], return_offsets_mapping=True),
    "a pair": lambda tokenizer, i: tokenizer(TEXTS[i], TEXTS[i - 1], return_token_type_ids=True),
    "words": lambda tokenizer, i: tokenizer(TEXTS[i].split(), is_split_into_words=True).word_ids(),
    "fixed": lambda tokenizer, i: tokenizer(
        TEXTS[i], padding="max_length", truncation=True, max_length=5, return_tensors="pt"
    ),
    "longest": lambda tokenizer, i: tokenizer(random.sample(TEXTS, 2), padding=True),
    "left, by fours": lambda tokenizer, i: tokenizer(
        random.sample(TEXTS, 3), padding=True, padding_side="left", pad_to_multiple_of=4
    ),
    "overflowing": lambda tokenizer, i: tokenizer(
        random.sample(TEXTS, 2),
        padding=True,
        truncation=True,
        max_length=3,
        stride=1,
        return_overflowing_tokens=True,
    ),
    "the library's own": lambda tokenizer, i: pickle.dumps(
        tokenizer.backend_tokenizer.encode(TEXTS[i])
    ),
}


@pytest.mark.parametrize("name", USES)
def test_a_tokenizer_is_remembered(name, tokenizer, keeps_everything):
    assert hits(compare(lambda index: USES[name](tokenizer, index))) >= 2 * ROWS


@pytest.mark.parametrize(
    "edit",
    [
        "tokenizer.add_tokens(['zy do'])",
        "core.normalizer = library.normalizers.Lowercase()",
        "core.pre_tokenizer = None",
        "core.post_processor = library.processors.TemplateProcessing('$A _', None, [('_', 1)])",
        "core.model = library.models.WordLevel({'?': 0, 'fox': 5}, '?')",
    ],
)
def test_a_change_to_a_tokenizer_is_seen(edit, tokenizer, keeps_everything):
    loader = compare(lambda index: tokenizer(TEXTS[index]))
    before = outcomes(loader)
    names = {
        "tokenizer": tokenizer,
        "core": tokenizer.backend_tokenizer,
        "library": need("tokenizers"),
    }
    exec(edit, names)
    assert outcomes(loader) == outcomes(DataLoader(loader.dataset, None)) != before


def test_whole_samples_follow_an_edit_to_a_tokenizers_own_token(tokenizer, keeps_everything):
    def row(index):
        return tokenizer(TEXTS[index], TEXTS[0]).input_ids, tokenizer.extra.lstrip

    tokenizer.extra = need("tokenizers").AddedToken("zy")
    loader = make(Calls(ROWS, row), None, options={"cache": True})
    assert outcomes(loader, 2) == outcomes(DataLoader(loader.dataset, None), 2)
    assert "cached samples: 4 hits" in loader.report()
    tokenizer.extra = need("tokenizers").AddedToken("zy", lstrip=True)
    tokenizer.add_tokens(["zy do"])
    assert outcomes(loader) == outcomes(DataLoader(loader.dataset, None))


def test_a_tokenizer_that_samples_is_not_remembered(tokenizer, keeps_everything):
    tokenizer.backend_tokenizer.model.dropout = 0.5
    dataset = Calls(50, lambda index: tuple(tokenizer(TEXTS[1]).input_ids))
    loader = make(dataset, None, collate_fn=tuple, options={"cache": True})
    assert len({*loader, *loader}) > 10
    assert hits(loader) == 0


@pytest.mark.parametrize("is_embedded", [False, True])
def test_an_audio_column_is_remembered(tmp_path, is_embedded, keeps_everything):
    datasets = need("datasets")
    paths = [tmp_path / f"{index}.wav" for index in range(ROWS)]
    for seed, path in enumerate(paths):
        write_wave(path, seed)
    need("soundfile") if datasets.__version__ < "4" else need_ffmpeg(paths[0])
    clips = [{"bytes": p.read_bytes() if is_embedded else None, "path": str(p)} for p in paths]
    rows = datasets.Dataset.from_dict({"clip": clips}).cast_column("clip", datasets.Audio())

    def read(index):
        clip = rows[index]["clip"]
        seen = [clip["array"], clip["sampling_rate"]]
        if type(clip) is not dict:
            clip.get_all_samples().data.zero_()
            seen += [vars(clip.get_all_samples()), clip.metadata.num_channels]
            seen += [vars(clip.get_samples_played_in_range(0.1, 0.2))]
        return seen

    assert hits(compare(read)) >= ROWS
