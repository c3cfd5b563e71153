import io
import re
import struct
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional

import flux
from flux.data import image_folder

COLOURS = {"cat": (255, 0, 0), "dog": (0, 255, 0), "fox": (0, 0, 255)}
EAGER = {"compile": False}


@pytest.fixture(scope="module")
def Image():
    return optional("PIL.Image")


@pytest.fixture
def written(Image, tmp_path):
    """Makes a folder with five plain images for each class, in that class's colour."""

    def write(name="pets", classes=COLOURS, count=5):
        for label in classes:
            (tmp_path / name / label).mkdir(parents=True)
            for i in range(count):
                image = Image.new("RGB", (6 + i, 9), COLOURS.get(label, "white"))
                image.save(tmp_path / name / label / f"{i}.png")
        return tmp_path / name

    return write


@pytest.fixture
def read_back(tmp_path):
    def read(image, name, size=8, options=None, **saving):
        (tmp_path / "one").mkdir(exist_ok=True)
        image.save(path := tmp_path / "one" / name, **saving)
        try:
            return image_folder(tmp_path, size, **options or {})[0][0]
        finally:
            path.unlink()

    return read


def colour_reader():
    """Its output is right for the classes of ``COLOURS`` from the start."""
    return flux.Chain(flux.GlobalMeanPool(), flux.flatten, flux.Dense(9 * np.eye(3, dtype="f")))


def test_pairs_come_class_by_class_as_floats(written):
    folder = image_folder(root := written(), (4, 6))
    assert (len(folder), folder.classes) == (15, ["cat", "dog", "fox"])
    assert folder.paths[6] == root / "dog" / "1.png"
    images, labels = folder[[14, 0, 5]]
    assert (images.shape, images.dtype, labels.tolist()) == ((3, 4, 6, 3), np.float32, [2, 0, 1])
    assert_array_equal(images[:, 0, 0], np.eye(3)[labels])
    assert_array_equal(folder[-1][0], folder.images[14])
    folder[:3][1][:] = 7
    assert folder.labels.tolist() == [0] * 5 + [1] * 5 + [2] * 5


@pytest.mark.parametrize(
    ("mode", "colour", "name", "wanted"),
    [
        ("L", 51, "a.png", 0.2),
        ("L", 51, "a.JPG", 0.2),
        ("1", 1, "a.bmp", 1),
        ("RGB", (255, 51, 0), "a.Jpeg", (1, 0.2, 0)),
        ("RGBA", (255, 51, 0, 255), "a.png", (1, 0.2, 0)),
        ("RGBA", (255, 0, 0, 51), "a.png", (1, 0.8, 0.8)),
        ("LA", (0, 0), "a.png", 1),
        ("P", (255, 51, 0), "a.gif", (1, 0.2, 0)),
        ("CMYK", (0, 204, 255, 0), "a.jpg", (1, 0.2, 0)),
        ("CMYK", (0, 204, 255, 0), "a.tif", (1, 0.2, 0)),
        ("I;16", 13107, "a.png", 0.2),
        ("I;16B", 13107, "a.TIFF", 0.2),
        ("I;16", 13107, "a.pgm", 0.2),
        ("F", 0.2, "a.tif", 0.2),
    ],
)
def test_every_mode_gives_its_colour(Image, read_back, mode, colour, name, wanted):
    image, wanted = Image.new(mode, (20, 12), colour), np.broadcast_to(wanted, (8, 8, 3))
    assert_allclose(read_back(image, name), wanted, atol=0.01)
    grey = read_back(image, name, options={"grey": True})
    assert_allclose(grey, wanted @ [[0.299], [0.587], [0.114]], atol=0.01)


def test_sixteen_bits_keep_their_precision_and_no_value_is_clipped(Image, read_back):
    assert_allclose(read_back(Image.new("I;16", (9, 9), 100), "a.png"), 100 / 65535, rtol=1e-6)
    with pytest.raises(ValueError, match=r"a\.tif .* from 300 to 300, not within 0 to 1"):
        read_back(Image.new("F", (9, 9), 300), "a.tif")


def test_a_transparent_palette_entry_is_white(Image, read_back):
    assert_array_equal(read_back(Image.new("P", (9, 9), (255, 0, 0)), "a.png", transparency=0), 1)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_photo_is_turned_upright(Image, read_back, orientation, turns, name):
    upright = np.add.outer(np.linspace(0, 160, 96), np.linspace(0, 80, 48)).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    found = read_back(Image.fromarray(np.rot90(upright, turns)), name, (12, 6), exif=exif)
    assert_allclose(found, read_back(Image.fromarray(upright), "b.png", (12, 6)), atol=0.02)


def test_cropping_keeps_the_middle(Image, read_back):
    stripes = Image.fromarray(np.uint8([[0] * 8 + [255] * 8 + [0] * 8] * 8))
    assert_array_equal(read_back(stripes, "a.png", options={"crop": True}), 1)
    assert read_back(stripes, "a.png").mean() == pytest.approx(1 / 3, abs=0.01)


def test_what_is_not_an_image_of_a_class_is_left_out(written, caplog):
    root = written()
    picture = (root / "cat" / "0.png").read_bytes()
    ignored = ["cat/._0.png", "cat/notes.txt", "cat/Thumbs.db", "cat/png", ".git/a.png", "top.png"]
    ignored += ["cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "docs/labels.csv"]
    for name in [*ignored, "dog/old/2019.jpg/a.jpg"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture)
    (root / "cow").mkdir()
    folder = image_folder(root, 4)
    assert folder.classes == ["cat", "cow", "dog", "fox"]
    assert np.bincount(folder[:][1]).tolist() == [5, 0, 6, 5]
    assert "top.png" in caplog.text
    assert "docs holds files but no images" in caplog.text


def test_links_are_followed_but_not_in_circles(written):
    root, more = written(), written("more", ["owl"])
    try:
        (root / "owl").symlink_to(more / "owl")
    except OSError:
        pytest.skip("needs the right to make links")
    (root / "cat" / "up").symlink_to(root)
    assert np.bincount(image_folder(root, 4).labels).tolist() == [5] * 4


@pytest.mark.parametrize("damage", ["empty", "text", "cut short", "gone"])
@pytest.mark.parametrize("name", ["0.jpg", "9.jpg"])
def test_a_damaged_image_is_named_when_it_is_read(Image, written, damage, name):
    root, whole = written(), io.BytesIO()
    Image.effect_noise((64, 64), 50).save(whole, "JPEG")
    contents = {"text": b"<html>404</html>", "cut short": whole.getvalue()[:900]}
    (path := root / "dog" / name).write_bytes(contents.get(damage, b""))
    folder = image_folder(root, 150)  # large enough for threads
    if damage == "gone":
        path.unlink()
    assert folder[0][1] == 0
    with pytest.raises(ValueError, match=re.escape(f"{path} is not a readable image")):
        folder[:]


@pytest.mark.parametrize(
    "parts", [["pets"], ["seg_train", "seg_test"], ["Training Set", "Test Set", "extra"]]
)
def test_the_folder_above_the_classes_is_refused(written, tmp_path, parts):
    for part in parts:
        written(part, count=1)
    with pytest.raises(ValueError, match="Pass a folder such as"):
        image_folder(tmp_path, 4)
    assert image_folder(tmp_path, 4, classes=parts).classes == parts


def test_a_folder_in_place_of_a_batch_is_explained(written):
    with pytest.raises(TypeError, match="Take a batch"):
        flux.build(flux.Dense(None, 2), image_folder(written(count=1), 4))


def test_a_train_can_be_a_class(written):
    names = ["bus", "freight train", "train"]
    assert image_folder(written(classes=names, count=1), 4).classes == names


def test_a_cameras_faulty_tags_do_not_cost_the_photo(Image, read_back):
    image = Image.fromarray(np.uint8([[0, 255], [0, 0]]))
    turned, text_for_a_number = (274, 3, 1, b"\6"), (282, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, text_for_a_number))
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert_array_equal(read_back(image, "1.png", 2, exif=exif)[..., 0], [[0, 0], [0, 1]])
    assert_array_equal(read_back(image, "1.png", 2, exif=b"garbled!")[..., 0], [[0, 1], [0, 0]])


def test_wrong_folders_and_sizes_are_explained(written, tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        image_folder(tmp_path, 4)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        image_folder(tmp_path / "nowhere", 4)
    root, _ = written("train"), written("val")
    with pytest.raises(ValueError, match="parts of a data set and not its classes"):
        image_folder(tmp_path, 4)
    with pytest.raises(TypeError, match="grey=True"):
        image_folder(root, (4, 4, 1))
    with pytest.raises(ValueError, match=r"\['fox'\], which are not among"):
        image_folder(root, 4, classes=["dog", "cat"])
    with pytest.raises(ValueError, match="distinct"):
        image_folder(root, 4, classes=[*COLOURS, "cat"])


def test_a_folder_with_no_subfolders_has_no_labels(written):
    folder = image_folder(written() / "fox", 4)
    assert (folder.classes, folder[:].shape) == ([], (5, 4, 4, 3))
    assert flux.predict(colour_reader(), folder, **EAGER).argmax(1).tolist() == [2] * 5


def test_every_split_has_each_class_in_proportion(written):
    folder = image_folder(written(), 4)
    train, test = flux.splitobs(folder, 0.8)
    assert (test.classes, test.labels.tolist()) == (folder.classes, [0, 1, 2])
    assert sorted(train.paths + test.paths) == folder.paths
    mapped = flux.mapobs(lambda pair: (1 - pair[0], pair[1]), folder)
    assert flux.splitobs(flux.splitobs(mapped, 0.8)[0], 9)[1][:][1].tolist() == [0, 1, 2]
    assert [part.labels.tolist() for _, part in flux.kfolds(folder)] == [[0, 1, 2]] * 5


def test_fit_predict_and_evaluate_take_it_as_it_is(written):
    folder, seen = image_folder(written(), 2), []

    def right(prediction, target):
        seen.append(sorted(target.tolist()))
        return flux.accuracy(prediction, target)

    model = flux.Chain(flux.flatten, flux.Dense(12, 3))
    options = {"epochs": 5, "validation": 0.2, "metrics": right, **EAGER}
    history = flux.fit(model, folder, None, flux.logitcrossentropy, flux.Adam(0.3), **options)
    assert (history["val_right"][-1], seen[-1]) == (1, [0, 1, 2])
    with pytest.raises(TypeError, match="y must be None"):
        flux.fit(model, folder, folder.labels, flux.logitcrossentropy)
    assert_array_equal(flux.predict(model, folder, 4, **EAGER).argmax(1), folder.labels)


@pytest.mark.parametrize("file", ["model.h5", "model.safetensors"])
def test_a_folder_that_lacks_a_class_shifts_no_label(written, tmp_path, file):
    train, lacking = image_folder(written(), 4), image_folder(written("few", ["dog", "fox"]), 4)
    model, options = colour_reader(), {"metrics": flux.accuracy, **EAGER}
    history = flux.fit(model, train, None, flux.logitcrossentropy, validation=lacking, **options)
    assert history["val_accuracy"] == [1]
    flux.save(tmp_path / file, model)
    model = flux.load(tmp_path / file, colour_reader())
    for data in lacking, flux.DataLoader(flux.mapobs(tuple, lacking), 4):
        assert flux.evaluate(model, data, None, flux.logitcrossentropy, **options)["accuracy"] == 1
    assert flux.fit(model, lacking, None, flux.logitcrossentropy, **options)["accuracy"] == [1]
    with pytest.raises(ValueError, match="classes="):
        flux.predict(model, lacking)
    numbered = image_folder(tmp_path / "few", 4, classes=train.classes)
    assert_array_equal(flux.predict(model, numbered, **EAGER).argmax(1), numbered.labels)
    other = image_folder(written("other", ["cat", "owl"]), 4)
    with pytest.raises(ValueError, match=r"\['owl'\], which are not among"):
        flux.evaluate(model, other, None, flux.logitcrossentropy)


def test_a_new_head_learns_the_new_folders_own_numbers(written):
    model = colour_reader()
    flux.fit(model, image_folder(written(), 4), None, flux.logitcrossentropy, **EAGER)
    model = flux.Chain(model[:-1], flux.Dense(9 * np.eye(3, 2, -1, dtype="f")))
    few = image_folder(written("few", ["dog", "fox"]), 4)
    history = flux.fit(model, few, None, flux.logitcrossentropy, metrics=flux.accuracy, **EAGER)
    assert history["accuracy"] == [1]


def test_threads_keep_the_order(written):
    images, labels = image_folder(written(), 150)[::-1]
    assert_array_equal(images.mean((1, 2)), np.eye(3)[labels])


def test_a_pass_holds_a_few_batches_and_not_the_folder(written):
    folder = image_folder(written(count=30), 64)
    tracemalloc.start()
    for _ in flux.DataLoader(folder, 2, shuffle=True):
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * folder[0][0].nbytes
