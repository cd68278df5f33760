import zipfile

import flatbuffers
import numpy as np

from onnxfit.importers.tflite import metadata, translate_tflite
from tests.importers.tflite.flatbuffer import Net, schema
from tests.support import normal


def build(builder, item):
    """Write a table from ``{field: value}``. A number is a byte, and a list a vector of tables."""
    if isinstance(item, str):
        return builder.CreateString(item)
    if isinstance(item, np.ndarray):
        return builder.CreateNumpyVector(item)
    if isinstance(item, list):
        entries = [build(builder, entry) for entry in item]
        builder.StartVector(4, len(entries), 4)
        for entry in reversed(entries):
            builder.PrependUOffsetTRelative(entry)
        return builder.EndVector()
    offsets = {k: build(builder, v) for k, v in item.items() if not isinstance(v, int)}
    builder.StartObject(max(item) + 1)
    for field, value in item.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            builder.PrependUint8Slot(field, value, 0)
    return builder.EndObject()


def classifier_metadata():
    normalization = {0: 1, 1: {0: np.float32([0.485, 0.456]), 1: np.float32([127.5])}}
    image = {0: "picture", 3: {0: 2, 1: {0: 1}}, 4: [normalization]}
    scores = {6: [{0: "labels.txt", 2: 2}, {0: "fr.txt", 2: 2, 3: "fr"}]}
    builder = flatbuffers.Builder()
    builder.Finish(build(builder, {0: "Pets", 3: [{2: [image], 3: [scores]}], 5: "MIT"}), b"M001")
    return bytes(builder.Output())


def imported(folder, content=None, files=()):
    net = Net()
    net.returns(net.op("RELU", [net.input(normal(2), name="x")], None, net.tensor(name="y")))
    if content:
        net.model.buffers.append(schema.BufferT(data=list(content)))
        net.model.metadata = [schema.MetadataT("TFLITE_METADATA", len(net.model.buffers) - 1)]
    path = net.save(folder / "net.tflite")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, text in dict(files).items():
            archive.writestr(name, text)
    source = translate_tflite(path)
    return source.model.metadata_props, source.notes


def test_labels_and_normalisation_carry_over(tmp_path):
    files = {"labels.txt": "cat\ndog\n", "fr.txt": "chat\nfélin\n"}
    properties, notes = imported(tmp_path, classifier_metadata(), files)
    assert not notes
    assert properties == {
        "name": "Pets",
        "license": "MIT",
        "x.name": "picture",
        "x.color_space": "RGB",
        "x.mean": "[0.485, 0.456]",
        "x.std": "[127.5]",
        "y.labels": "cat\ndog\n",
        "y.labels.fr": "chat\nfélin\n",
    }


def test_appended_files_need_no_metadata(tmp_path):
    assert imported(tmp_path, files={"labels.txt": "cat"}) == ({"file.labels.txt": "cat"}, [])


def test_large_and_binary_files_are_left_out(tmp_path):
    files = {"bomb.txt": b"a" * (metadata.MOST_FILE_BYTES + 1), "index.bin": b"\xff\xfe"}
    properties, notes = imported(tmp_path, files=files)
    assert not properties
    assert ["bomb.txt" in notes[0], "index.bin" in notes[1]] == [True, True]


def test_damaged_metadata_does_not_stop_a_conversion(tmp_path):
    properties, notes = imported(tmp_path, classifier_metadata()[:60])
    assert not properties
    assert notes == ["The source's metadata is damaged, and was left out."]
