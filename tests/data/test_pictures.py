import base64
import io
import json

import pyarrow.parquet
import pytest
from PIL import Image
from tiny_pictures import picture

from offbeat import pictures
from offbeat.config import Data
from offbeat.data import load_data, load_problems, write_rows
from offbeat.errors import InputError, RunError


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


FIRST, SECOND = encoded(picture(0)), encoded(picture(1), "JPEG")
TEXT = {"type": "text", "text": "What?"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set/pics").mkdir(parents=True)
    for name, data in {"a.png": FIRST, "b.jpg": SECOND, "cut.png": FIRST[:-60], "note.png": b"hello"}.items():
        (tmp_path / "set/pics" / name).write_bytes(data)
    return tmp_path / "set"


def read(source, **settings):
    problems = load_problems(source if isinstance(source, list) else str(source), Data(**settings), "train")
    return [(p.prompt, [pictures.bytes_of(one) for one in p.images]) for p in problems]


def jsonl(folder, *rows):
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def user(content):
    return [{"role": "user", "content": content}]


def test_paths_start_at_the_data_file_in_every_format(folder):
    both = [("What?", [FIRST]), ("Which?", [FIRST, SECOND])]
    rows = (
        {"prompt": "What?", "image": "pics/a.png"},
        {"prompt": "Which?", "images": ["pics/a.png", "pics/b.jpg"]},
    )
    assert read(jsonl(folder, *rows)) == read(folder) == both
    (folder / "a.csv").write_text(
        'prompt,Images\nWhat?,pics/a.png\nWhich?,"[""pics/a.png"", ""pics/b.jpg""]"\n'
    )
    assert read(folder / "a.csv") == both


def test_bytes_in_parquet_and_a_saved_data_set(tmp_path):
    import datasets

    rows = [{"prompt": "What?", "image": {"bytes": FIRST, "path": "gone.png"}, "images": []}]
    rows.append({"prompt": "Which?", "image": None, "images": [{"bytes": SECOND, "path": None}]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    stored = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    stored = stored.cast_column("images", datasets.List(datasets.Image()))
    stored.save_to_disk(tmp_path / "saved")
    assert (
        read(tmp_path / "a.parquet") == read(tmp_path / "saved") == [("What?", [FIRST]), ("Which?", [SECOND])]
    )
    assert read(Data(train=stored).train) == read(tmp_path / "saved")
    assert isinstance(stored[0]["image"], Image.Image)  # the user's own set still decodes


@pytest.mark.parametrize(
    ("part", "more"),
    [
        ({"type": "image", "text": None}, {"images": ["pics/a.png"]}),
        ({"type": "image", "image": "pics/a.png"}, {}),
        ({"type": "image", "path": "pics/a.png"}, {"image": "pics/a.png"}),
        (
            {
                "type": "image_url",
                "image_url": {"url": f"data:image/png;base64,{base64.b64encode(FIRST).decode()}"},
            },
            {},
        ),
    ],
)
def test_image_parts_keep_their_place_in_a_message(folder, part, more):
    assert read(jsonl(folder, {"prompt": user([TEXT, part, TEXT])} | more)) == [
        (user("What?<image>What?"), [FIRST])
    ]


def test_a_template_can_place_the_picture(folder):
    file = jsonl(folder, {"question": "What?", "image": "pics/a.png"})
    assert read(file, template="{question} {image}") == [("What? <image>", [FIRST])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "pics/none.png"}, "the picture 'pics/none.png' does not exist"),
        ({"image": "pics"}, "is no file"),
        ({"image": "pics/cut.png"}, "cut.png is broken"),
        ({"images": ["pics/a.png", "pics/note.png"]}, "note.png is broken: it is none of PNG"),
        ({"image": "https://example.invalid/a.png"}, "offbeat fetches none"),
        ({"image": 3}, "holds 3 where a picture should be"),
        (
            {"prompt": "<image> or <image>?", "image": "pics/a.png"},
            "has 1 picture, but its prompt has a place for 2",
        ),
        ({"prompt": "<image>What?", "image": None}, "has 0 pictures"),
        ({"prompt": user([{"type": "image"}, TEXT])}, "has 0 pictures"),
    ],
)
def test_a_bad_picture_is_named_with_its_row(folder, row, message):
    with pytest.raises(InputError, match=f"train.jsonl line 2.*{message}"):
        read(jsonl(folder, {"prompt": "What?", "image": "pics/a.png"}, {"prompt": "What?"} | row))


def test_an_empty_column_leaves_a_text_set_as_it_is(folder):
    cells = [None, "", [], [None], "[]", {"bytes": None, "path": None}]
    file = jsonl(folder, *({"prompt": "What is <image>?", "image": cell} for cell in cells))
    assert read(file) == [("What is <image>?", [])] * len(cells)
    assert [p.columns["image"] for p in load_problems(str(file), Data(), "train")] == cells


def test_a_copy_of_rows_from_python_needs_nothing_else(folder, monkeypatch):
    monkeypatch.chdir(folder)
    rows = [{"prompt": "What?", "image": picture(2)}, {"prompt": "What?", "image": "pics/a.png"}]
    rows.append({"prompt": user([{"type": "image", "image": picture(3).convert("CMYK")}, TEXT])})
    before = load_data(Data(train=rows), 0)
    write_rows(rows, folder / "run/train.jsonl")
    (folder / "pics/a.png").write_bytes(SECOND)
    after = load_data(Data(train="run/train.jsonl"), 0)
    assert before.fingerprint == after.fingerprint != load_data(Data(train=rows), 0).fingerprint
    opened, path = (pictures.row_for_users(problem)["image"] for problem in after.train[:2])
    assert (opened.tobytes(), path) == (picture(2).tobytes(), "pics/a.png")
    with pytest.raises(RunError, match=r"a\.png was changed"):
        pictures.bytes_of(before.train[1].images[0])


def test_a_holdout_goes_by_the_picture_too():
    data = load_data(
        Data(train=[{"prompt": "What?", "image": picture(i % 4)} for i in range(8)], holdout=0.25), 0
    )
    trained, held = ({p.images for p in problems} for problems in (data.train, data.eval["holdout"]))
    assert trained and held and len(trained) + len(held) == len(trained | held) == 4


def test_a_photo_is_turned_upright_and_transparency_is_white():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert pictures.decode(encoded(picture(0), "JPEG", exif=turned)).size == (64, 96)
    assert pictures.decode(encoded(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)


def test_shapes_are_held_out_and_lack_the_colour_of_their_answer():
    data = load_data(Data(train="shapes", eval="shapes"), 0)
    trained, held = ({p.images for p in problems} for problems in (data.train, data.eval["shapes"]))
    assert (len(trained), len(held), trained & held) == (96, 100, set())
    for problem in data.train[:8]:
        seen = {colour for _, colour in pictures.decode(problem.images[0].data).getcolors()}
        assert len(seen) == 4 and ((224, 32, 32) in seen) == (problem.answer != "red")
