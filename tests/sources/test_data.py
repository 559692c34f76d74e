import gzip
import json
import pickle
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from effpath.core.messages import InputError
from effpath.sources.data import arrays, load_data, rows
from effpath.sources.data.tables import Columns, read_table
from effpath.sources.models import LoadedModel
from effpath.sources.models.code import NamedFunction
from effpath.sources.models.preprocessing import Preprocessing

pytestmark = pytest.mark.filterwarnings("ignore:leaving out")

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), dtype=np.uint8)
GREY = PIXELS[..., 0].copy()
LABELS = np.array([2, 0, 1, 1, 0, 2], dtype=np.uint8)


def classifier(first, **options):
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten()] if isinstance(first, nn.Conv2d) else []
    module = nn.Sequential(first, *pool)
    return LoadedModel(module, Preprocessing(**options).fitted_to(module), name="net")


def load(path, model=None, **options):
    samples = load_data(Path(path), model or classifier(nn.Conv2d(3, 3, 1)), **options).samples
    return samples.whole()


def save(name, image, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(name, **options)


def as_pixels(x):
    return (x * 255).round().byte().movedim(-3, -1).numpy()


def test_every_kind_of_picture_is_read_as_a_viewer_shows_it():
    rgb, grey = PIXELS[0], GREY[0]
    turned = Image.Exif()
    turned[0x0112] = 6  # turn clockwise to view
    alpha = np.where(grey > 128, 255, 0).astype(np.uint8)[..., None]
    save("d/0/cmyk.tif", Image.fromarray(rgb).convert("CMYK"))
    save("d/0/deep.png", grey.astype(np.uint16) * 257)
    save("d/0/exif.png", np.rot90(rgb), exif=turned)
    save("d/0/grey.png", grey)
    save("d/0/rgba.png", np.dstack([rgb, alpha]))
    save("d/0/sub/UPPER.PNG", rgb)
    three = np.dstack([grey] * 3)
    np.testing.assert_array_equal(
        as_pixels(load("d").x), [rgb, three, rgb, three, np.where(alpha, rgb, 255), rgb]
    )


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        ("png", np.uint16, 4095),
        ("tif", np.uint16, 1023),
        ("tif", np.int32, 255),
        ("tif", np.float32, 1),
        ("tif", np.float32, 255),
    ],
)
def test_deep_pictures_share_one_white_and_do_not_turn_black(suffix, dtype, white):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    save(f"d/a-dim.{suffix}", (white * ramp / 5).astype(dtype))
    save(f"d/bright.{suffix}", (white * ramp).astype(dtype))
    save("d/negative.tif", (ramp - 1).astype(np.float32))
    batch = load("d", classifier(nn.Conv2d(1, 3, 1)))
    np.testing.assert_allclose(batch.x[:, 0], [ramp / 5, ramp], atol=1 / 255)
    assert [(each.id, "negative" in each.problem) for each in batch.skipped] == [("negative.tif", True)]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_grey_tiff_is_turned_upright_and_is_not_read_as_its_negative(dtype):
    stored, turned = np.linspace(0, 255, 24).round().reshape(4, 6), Image.Exif()
    turned[0x0112] = 6
    save("d/black.tif", (stored * (np.iinfo(dtype).max // 255)).astype(dtype), exif=turned)
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    Path("d/white.tif").write_bytes(Path("d/black.tif").read_bytes().replace(black_is_zero, white_is_zero))
    found = as_pixels(load("d", classifier(nn.Conv2d(1, 3, 1))).x)[..., 0]
    np.testing.assert_array_equal(found, [np.rot90(stored, -1), 255 - np.rot90(stored, -1)])


def test_twelve_bit_colours_are_named_since_pillow_drops_their_lower_byte():
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    Path("d").mkdir()
    for white in (4095, 65535):
        header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, *[white] * 3)
        chunks = map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(pixel), b"IEND"])
        Path(f"d/{white}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    batch = load("d")
    assert (batch.x.flatten().tolist(), [each.id for each in batch.skipped]) == ([1, 1, 1], ["4095.png"])


def test_strays_are_ignored_and_unreadable_pictures_are_named():
    for index, name in enumerate(["ant/a.png", "bee/b.png", "cat/c.png", ".cache/d.png", "cover.png"]):
        save(f"d/{name}", PIXELS[index])
    Path("d/notes").mkdir()
    for name in ["notes/todo.txt", "ant/Thumbs.db", "ant/._a.png", "ant/0.jpg"]:
        Path("d", name).write_text("not a picture")
    Path("d/bee/cut.png").write_bytes(Path("d/bee/b.png").read_bytes()[:150])
    Path("d/cat/loop").symlink_to("..")
    batch = load("d")
    assert (batch.ids, batch.labels.tolist()) == (["ant/a.png", "bee/b.png", "cat/c.png"], [0, 1, 2])
    assert [sample.id for sample in batch.skipped] == ["ant/0.jpg", "bee/cut.png"]
    np.testing.assert_array_equal(as_pixels(batch.x), PIXELS[:3])


def test_split_folders_are_not_classes_and_a_flat_folder_has_no_labels(capsys):
    for name in ["train/2/a.png", "Val/1/b.png"]:
        save(f"d/{name}", PIXELS[0])
    assert load("d").labels.tolist() == [1, 2]
    assert "Reading 'Val', 'train' together" in capsys.readouterr().err
    assert load("d/train/2").labels is None


def test_resize_crops_the_centre_and_thumbnails_undo_the_normalisation():
    save("d/a.png", PIXELS[0])
    save("d/b.png", PIXELS[1, :, 1:9])
    with pytest.raises(InputError, match=r"b.png has shape \[3, 8, 8\].*resize="):
        load("d")
    model = classifier(nn.Conv2d(3, 3, 1), size=(8, 8), mean=(0.1, 0.2, 0.3), std=(0.5,))
    x = load("d", model).x
    np.testing.assert_allclose(
        x.movedim(1, -1), (PIXELS[:2, :, 1:9] / 255 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-6
    )
    np.testing.assert_array_equal(model.preprocessing.thumbnails(x), PIXELS[:2, :, 1:9])


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def array_files():
    np.savez("named.npz", Images=GREY, Labels=LABELS)
    np.savez("positional.npz", GREY[..., None], np.eye(3)[LABELS])
    np.savez("splits.npz", x_train=GREY[:2], y_train=LABELS[:2], x_test=GREY[:, None], y_test=LABELS[:, None])
    np.savez("floats.npz", x=(GREY / 255).astype(">f8"), y=np.array(["a", "b", "c"])[LABELS])
    np.save("x.npy", GREY[..., None] / 255)
    np.save("y.npy", LABELS.astype(float))
    for name, array in [("t-images-idx3-ubyte", GREY), ("t-labels-idx1-ubyte", LABELS)]:
        Path(name).write_bytes(idx(array))
        Path(f"{name}.gz").write_bytes(gzip.compress(idx(array)))


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("named.npz", {}),
        ("positional.npz", {}),
        ("splits.npz", {"inputs": ["x_test"], "labels": "y_test"}),
        ("floats.npz", {}),
        ("x.npy", {"labels": "y.npy"}),
        ("t-images-idx3-ubyte", {}),
        ("t-images-idx3-ubyte.gz", {}),
    ],
)
def test_arrays_in_every_layout_give_the_same_batch(array_files, file, options):
    batch = load(file, classifier(nn.Conv2d(1, 3, 1)), **options)
    torch.testing.assert_close(batch.x, torch.tensor(GREY[:, None] / 255, dtype=torch.float32))
    assert batch.labels.tolist() == LABELS.tolist()


def test_a_spawned_worker_maps_an_array_again_and_imports_the_preprocessing():
    np.save("x.npy", x := np.arange(4e5, dtype=np.float32).reshape(100, -1))
    Path("json.py").write_text("def halved(row): return row / 2")  # a taken name, so not importable by it
    model = classifier(nn.Linear(4000, 2), function=NamedFunction("json.py:halved"))
    sent = pickle.dumps(load_data(Path("x.npy"), model).samples)
    assert len(sent) < x.nbytes / 100
    assert b"json_" not in sent
    assert pickle.loads(sent)[7].x.tolist() == (x[7] / 2).tolist()


@pytest.mark.parametrize(
    ("label", "message"), [("-100", "stands for none"), ("−100.0", "stands for none"), ("x", "not names")]
)
def test_a_label_that_is_no_class_is_named_with_its_line(label, message):
    Path("t.csv").write_text(f"a,label\n\n1,0\n2,1\n3,{label}\n4,1\n" + "5,2\n" * (label == "x"))
    with pytest.raises(InputError, match=f"t.csv, line 5: .*{message}"):
        load("t.csv", classifier(nn.Linear(1, 3)))


def test_a_limit_draws_the_same_samples_from_all_over(array_files):
    np.savez("sorted.npz", x=np.arange(300.0)[:, None], y=np.arange(300) // 100)
    first, second = (load("sorted.npz", classifier(nn.Linear(1, 3)), limit=30) for _ in range(2))
    assert first.ids == second.ids == [str(int(value)) for value in first.x[:, 0]]
    assert len(first.ids) == 30
    assert set(first.labels.tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("splits.npz", {}, "'x_train', 'y_train'.*inputs="),
        ("named.npz", {"labels": "y"}, "'Images', 'Labels'.*labels="),
        ("objects.npz", {}, "pickles are never loaded"),
        ("objects.npy", {}, "pickles are never loaded"),
        ("cut.npz", {}, "is complete"),
        ("cut.idx", {}, "declares 480 bytes and has 4"),
        ("huge.idx", {}, "the limit is 8 GiB"),
        ("x.npy", {"labels": "short.npy"}, r"shape \[2\], but there are 6"),
        ("x.npy", {}, r"net fails on a batch of shape \[1, 8, 10, 1\]"),
        ("book.xlsx", {}, r"\.csv"),
        ("missing.csv", {}, "no file or folder"),
        (".", {}, "holds no pictures"),
    ],
)
def test_bad_data_names_its_cause(array_files, file, options, message):
    np.savez("objects.npz", x=np.array([[{}]]))
    np.save("objects.npy", np.array([[{}]]))
    np.save("short.npy", LABELS[:2])
    Path("book.xlsx").touch()
    Path("cut.npz").write_bytes(Path("named.npz").read_bytes()[:300])
    Path("cut.idx").write_bytes(idx(GREY)[:20])
    Path("huge.idx").write_bytes(struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**31))
    with pytest.raises(InputError, match=message):
        load(file, **options)


def test_files_past_a_limit_are_refused(array_files, monkeypatch):
    Path("t.csv").write_text(TEXT)
    for reader, file in [(arrays, "named.npz"), (rows, "t.csv")]:
        monkeypatch.setattr(reader, "MAX_BYTES", 10)
        with pytest.raises(InputError, match="the limit"):
            load(file)


def test_the_model_has_to_return_one_score_for_each_named_class(array_files):
    with pytest.raises(InputError, match=r"returns shape \[1, 3, 8, 10\]"):
        load("named.npz", classifier(nn.Sequential(nn.Conv2d(1, 3, 1))))
    with pytest.raises(InputError, match="2 class names, but net has 3"):
        load("named.npz", replace(classifier(nn.Conv2d(1, 3, 1)), class_names=("a", "b")))


def table(content, name="t.csv", inputs=(), labels=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source = read_table(Path(name), Columns(inputs, labels))
    return [list(source.read(row)) for row in range(len(source.ids))], source.labels


TEXT = 'text,label\n"Slow, but good; I ""liked"" it",pos\n=1+1,neg\nCafé,pos\n'
SENTENCES = [['Slow, but good; I "liked" it'], ["=1+1"], ["Café"]], ["pos", "neg", "pos"]
RECORDS = [json.dumps({"Text": text, "LABEL": label}) for (text,), label in zip(*SENTENCES)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "Reviews, May\n,\n" + TEXT.replace("\n", "\n\n,\n"),
        "sep=;\n" + TEXT.replace(",label", ";label").replace(",pos", ";pos").replace(",neg", ";neg"),
        TEXT.replace("text,label", " TEXT , Label ,,"),
        'label\tsentence\npos\tSlow, but good; I "liked" it\nneg\t=1+1\npos\tCafé',
        TEXT.replace("Café", "text,label\nCafé"),
    ],
)
def test_text_as_people_save_it(content):
    assert table(content) == SENTENCES


def test_json_lines_pairs_and_literal_quotes():
    assert table("\ufeff" + "\r\n\r\n".join(RECORDS), "t.JSONL") == SENTENCES
    pair = table('a\tb\tgold\n"Hi" he said\t"no\t1\nx\ty\t0\n', inputs=["B", "a"], labels="Gold")
    assert pair == ([['"no', '"Hi" he said'], ["y", "x"]], ["1", "0"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "a,b,class\n1.5,-2,x\n1234,0.25,y\n"),
        ("t.csv", ",a,b,class\n0,1.5,-2,x\n1,1.234e3,.25,y\n"),
        ("t.csv", "a,remarks,b,class\n1.5,checked,-2,x\n1234,,0.25,y\n"),
        ("t.csv", "0,1,class\n1.5,-2,x\n1234,0.25,y\n"),
        ("t.csv", "Trial 3;;;\nID;a;b;Class\n7;1,5;−2;x\n8;1234;0,25;y\n"),
        ("t.jsonl", '{"x": [1.5, -2], "y": "x"}\n{"y": "y", "x": [1234, 0.25]}'),
    ],
)
def test_numbers_as_people_save_them(name, content):
    assert table(content, name) == ([[1.5, -2], [1234, 0.25]], ["x", "y"])


@pytest.mark.parametrize(
    "cells", ["1,402.5;-3.25", "1.402,5;-3,25", "1\xa0402,50;−3,25", "1 402.5;-３.２５", "1402,5;-3,250"]
)
def test_thousands_in_any_way_that_the_table_settles(cells):
    assert table(f"a;b;y\n{cells};x\n7;8;z") == ([[1402.5, -3.25], [7, 8]], ["x", "z"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a;label\n1,234;x\n5;y\n", "line 2: '1,234' in column 'a' is not a plain number"),
        ("t.csv", "a;b;label\n1,5;2,5;x\n3,5;4.5;y\n", "line 3: '4.5' in column 'b'"),
        ("t.csv", "a;b;label\n1,5;2,5;x\n3,5;n.a.;y\n", "line 3: 'n.a.' in column 'b'"),
        ("t.csv", "a;b;label\n1.5;2.5;x\n3.5;4,5;y\n", "line 3: '4,5' in column 'b'"),
        ("t.csv", "a;b;label\n1.234;2.345;x\n3.456;1,2,3;y\n", "line 3: '1,2,3' in column 'b'"),
        ("t.jsonl", '{"text": "a b", "labels": [0, 2]}', "line 1 has a list.*task="),
        ("t.csv", "a,b,label\n1,2,x\n3,,y\n", "line 3: '' in column 'b'"),
        ("t.csv", "text,label\nfine,x\nslow, but good,y\n", "line 3 has 3 cells"),
        ("t.csv", 'text,label\n"open,x\nfine,y\n', "line 2.*quotation marks"),
        ("t.csv", "text,label\nfine,x\nTotal: 1\n", "line 3 has no 'label'"),
        ("t.csv", "text,label,target\nfine,x,y\n", "Choose one with labels="),
        ("t.csv", "text,Text,label\na,b,x\n", "'text' twice"),
        ("t.csv", "1.5,2,0\n3,4,1\n", "names the columns"),
        ("t.csv", "text,label\n", "no samples"),
        ("t.csv", "\n", "is empty"),
        ("t.csv", TEXT.encode("utf-16"), "Save it as UTF-8"),
        ("t.jsonl", RECORDS[0] + "\n{", "line 2 is not a JSON object"),
        ("t.jsonl", '{"x": [1, 2]}\n{"x": [1]}', "line 2 has 1 numbers"),
    ],
)
def test_an_ambiguous_table_names_the_line_and_the_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        table(content, name)


def test_a_text_model_of_one_s_own_needs_a_function():
    Path("t.csv").write_text("id,text\nfirst,ab\nblank,\nlast,cd\n")
    module = nn.Sequential(nn.Embedding(128, 2), nn.Flatten())
    with pytest.raises(InputError, match="preprocess="):
        load("t.csv", classifier(module))
    batch = load("t.csv", classifier(module, function=lambda text: list(text.encode())))
    assert (batch.ids, batch.x.tolist()) == (["first", "last"], [[97, 98], [99, 100]])
    assert [sample.id for sample in batch.skipped] == ["blank"]
