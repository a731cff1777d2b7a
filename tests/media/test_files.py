"""Media that travels as a file gives the tokens and pixels of plain vLLM, bit for bit, or is decoded in the proxy."""

import base64
import io
import re
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import pytest
from PIL import ExifTags, Image, TiffImagePlugin

from ray_epd.app.proxy.media.file_item import source_of
from tests.support.checkpoints import checkpoint
from tests.support.media import (
    as_image,
    as_video,
    data_url,
    document,
    encoded_image,
    film,
    image,
    item,
    pages_of,
    recording,
    with_late_orientation,
)
from tests.support.servers import SMOLVLM

pytestmark = pytest.mark.ci

LARGE = {"size": {"shortest_edge": 64 * 64, "longest_edge": 1 << 21}}


@pytest.fixture(scope="module")
def paths():
    from tests.support.files import engine_config, file_path

    with ExitStack() as open_paths:
        yield cache(lambda model, **engine: open_paths.enter_context(file_path(engine_config(model, **engine))))


@pytest.fixture
def qwen(paths):
    return paths(checkpoint("qwen_vl"))


def frames(count, **more):
    return {"media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": count, **more}}}


def decoding_as_the_proxy(path):
    """Makes that the reference, since plain vLLM believes a stream's header, and loses frames of a transport stream."""
    return patch.object(path, "plain", lambda *parts, **options: path.ours(*parts, decodes_here=True, **options))


def turned(file_format, orientation=6):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return encoded_image(3, (192, 64), file_format, exif=exif)


def refusal(path, *parts, **options):
    from vllm.exceptions import GracefulHTTPError

    with pytest.raises(GracefulHTTPError) as refused:
        path.ours(*parts, **options)
    return refused.value.http_status, refused.value.message


def animation(file_format):
    first, second = (Image.new("RGB", (64, 96), colour) for colour in ("red", "blue"))
    first.save(file := io.BytesIO(), file_format, save_all=True, append_images=[second])
    return file.getvalue()


IMAGES = {
    **{name: encoded_image(1, file_format=name) for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")},
    **{mode: encoded_image(2, (90, 301), mode=mode) for mode in ("RGBA", "LA", "P", "1")},
    "CMYK": encoded_image(2, file_format="JPEG", mode="CMYK"),
    **{f"turned {name}": turned(name) for name in ("JPEG", "PNG", "WEBP", "TIFF")},
    **{f"animated {name}": animation(name) for name in ("GIF", "PNG", "WEBP", "MPO")},
}


@pytest.mark.parametrize("model", ["qwen_vl", "gemma"])
def test_each_kind_of_image_is_one_file_and_gives_the_same_pixels(paths, model):
    for name, data in IMAGES.items():
        trace = paths(checkpoint(model)).same(as_image(data)).trace
        assert (name, trace.media_files, trace.decoded_in_proxy) == (name, 1, None)


def test_the_tiles_of_a_file_are_the_rows_of_its_pixels(paths):
    ours = paths(SMOLVLM).same(image(1, (128, 64)), mm_processor_kwargs={"size": {"longest_edge": 1024}})
    assert (ours.trace.media_files, len(ours.cut)) == (1, 3)


def test_files_need_no_processor_cache_and_may_stand_beside_decoded_items(paths, qwen):
    listed = item("video", "data:video/jpeg;base64," + ",".join([base64.b64encode(IMAGES["JPEG"]).decode()] * 4))
    for path in (qwen, paths(checkpoint("qwen_vl"), mm_processor_cache_gb=0, enable_prefix_caching=False)):
        ours = path.same(image(1), listed, image(2), image(1), as_video(film(20)))
        assert sorted(bool(source_of(feature.data)) for feature in ours.features) == [False, *[True] * 4]


def test_a_file_is_neither_decoded_nor_processed_in_the_proxy(qwen):
    video = as_video(film(20))
    with patch("PIL.ImageFile.ImageFile.load", side_effect=AssertionError):
        ours = qwen.ours(as_image(IMAGES["JPEG"]), as_image(IMAGES["PNG"]), video)
    assert all(any(field.data.is_meta for name, field in f.data.items() if "pixel" in name) for f in ours.features)


def test_an_item_that_differs_from_its_header_gives_no_pixels(qwen):
    lying, cut = with_late_orientation(encoded_image(1, (192, 64))), encoded_image(1, (640, 480), "JPEG")[:2000]
    assert [qwen.pixels(f) for f in qwen.ours(as_image(lying), as_image(cut)).features] == ["differs", "unreadable"]
    assert qwen.ours(as_image(lying), decodes_here=True).tokens == qwen.plain(as_image(lying)).tokens


def test_a_worker_whose_processor_has_other_settings_gives_no_pixels(qwen):
    (feature,) = qwen.ours(image(1)).features
    with patch.dict(qwen._preprocessor._processor._settings[0], image_mean=[0, 0, 0]):
        assert qwen.pixels(feature) == "differs"


@pytest.mark.parametrize(
    ("part", "options", "cause"),
    [
        (as_image(encoded_image(1, (3, 64))), {}, "header"),
        (image(1), {"skip_mm_cache": True}, "no worker"),
        (image(1), {"media_io_kwargs": {"image": {"image_mode": "RGBA"}}}, "header"),
        (as_video(film(20)), {"mm_processor_kwargs": {"fps": [2.0]}}, "header"),
    ],
    ids=["narrow", "render", "other mode", "options by video"],
)
def test_what_has_no_outline_is_decoded_in_the_proxy_and_the_trace_says_why(qwen, part, options, cause):
    trace = qwen.same(part, **options).trace
    assert trace.media_files == 0 and cause in trace.decoded_in_proxy


@pytest.mark.parametrize(
    "make",
    [
        lambda: film(300),
        lambda: film(300, uneven=True),
        lambda: film(300, gop=1000),
        lambda: film(300, container="matroska"),
        lambda: film(300, container="webm", codec="libvpx"),
        lambda: film(300, container="mpegts", codec="mpeg4", gop=100),
        lambda: film(300, **{"intra-refresh": "1"}),
    ],
    ids=["mp4", "uneven", "one key frame", "mkv", "webm", "seek to no key frame", "intra refresh"],
)
@pytest.mark.parametrize("count", [97, 45])
def test_each_segment_is_decoded_by_itself_and_has_the_whole_videos_pixels(qwen, make, count):
    with decoding_as_the_proxy(qwen):
        segments = qwen.same(as_video(make()), **frames(count), mm_processor_kwargs=LARGE).cut
    works = [source_of(segment.data).work for segment in segments]
    assert len(works) == {97: 3, 45: 2}[count] and sum(len(work.segment.frames) for work in works) == count
    assert len({segment.identifier for segment in segments}) == len(segments)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libvpx-vp9", {"uneven": True}),
        ("h264", "libx264", {}),
        ("avi", "libx264", {}),
        ("mpegts", "libx264", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe", "frag_duration": "200000"}),
    ],
)
def test_a_recorded_stream_gives_what_the_proxy_would_have_decoded(qwen, container, codec, options):
    part = as_video(recording(container, codec, **options))
    with decoding_as_the_proxy(qwen):
        assert len(qwen.same(part, **frames(50), mm_processor_kwargs=LARGE).cut) == 2


@pytest.mark.parametrize(
    ("options", "by_itself"),
    [
        ({}, True),
        ({"do_sample_frames": False}, False),
        ({"resample": 2}, False),
        ({"videos_kwargs": {"do_normalize": False}}, True),
    ],
    ids=str,
)
def test_a_clip_of_32_frames_is_spread_also_with_options_of_its_own(qwen, options, by_itself):
    segments = qwen.same(as_video(film(128, (320, 256))), **frames(32), mm_processor_kwargs=LARGE | options).cut
    assert len(segments) > 1 and {bool(source_of(part.data).work.segment) for part in segments} == {by_itself}


def test_a_clip_whose_frames_are_all_loaded_is_sampled_by_the_processor_and_then_cut(qwen):
    segments = qwen.same(as_video(film(32, (320, 256), fps=2)), mm_processor_kwargs=LARGE).cut
    assert len(segments) == 4 and not any(source_of(part.data).work.segment for part in segments)


def test_a_segment_whose_frames_are_not_where_the_header_said_gives_no_pixels(qwen):
    from dataclasses import replace

    from msgspec import structs

    (video,) = qwen.ours(as_video(film(300)), **frames(97)).features
    segment = qwen.model.cut(video)[1]
    source = source_of(segment.data)
    for change in ({"after_ms": source.work.segment.after_ms + 5}, {"last_ms": source.work.segment.last_ms + 100}):
        work = structs.replace(source.work, segment=structs.replace(source.work.segment, **change))
        segment.data.file_source = replace(source, work=work)
        assert qwen.pixels(segment) == "differs"


def test_pruned_video_stays_whole(paths):
    path = paths(checkpoint("qwen_vl"), video_pruning_rate=0.5)
    ours = path.same(as_video(film(90)), **frames(80))
    assert (len(ours.cut), ours.trace.media_files) == (1, 1)


def test_a_videos_memory_is_that_of_a_segment_and_its_other_limits_hold(qwen):
    part = as_video(film(1001, (64, 64)))
    assert qwen.ours(part, **frames(1000), limits={"memory": "512MiB"}).trace.media_files == 1
    for limit in ({"frames": 999}, {"pixels": 999 * 64 * 64}, {"memory": "64MiB"}):
        status, message = refusal(qwen, part, **frames(1000), limits=limit)
        assert status == 413 and "video 1" in message and f"limits.{next(iter(limit))}" in message


def test_a_small_clip_needs_no_more_memory_in_segments_than_whole(qwen):
    assert qwen.ours(as_video(film(9, (64, 64))), **frames(8), limits={"memory": "64MiB"}).trace.media_files == 1


PAGES = (128, 96), (96, 192), (64, 64)


@pytest.mark.parametrize("file_format", ["PDF", "TIFF"])
@pytest.mark.parametrize("options", [{}, {"skip_mm_cache": True}], ids=["on workers", "in the proxy"])
def test_a_document_is_its_pages_in_order(qwen, file_format, options):
    data = document(file_format, *PAGES)
    ours = qwen.same(image(1), as_image(data), image(2), reference=[image(1), *pages_of(data), image(2)], **options)
    assert len(ours.features) == 5 and ours.trace.media_files == (0 if options else 5)


@pytest.mark.parametrize(
    "part",
    [
        lambda url: {"type": "file", "file": {"filename": "a.pdf", "file_data": url}},
        lambda url: {"type": "file", "file": {"file_data": url.partition(",")[2]}},
        lambda url: {"type": "input_file", "file_data": url},
        lambda url: {"type": "input_file", "file_url": url},
        lambda url: {"type": "input_image", "image_url": url, "detail": "auto"},
    ],
)
def test_a_pdf_may_come_as_any_kind_of_file_part(qwen, part):
    data = document("PDF", *PAGES)
    qwen.same(part(data_url("application/pdf", data)), reference=pages_of(data))


def test_a_tiffs_thumbnail_is_no_page(qwen):
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for kind, size in ((0, (128, 96)), (1, (32, 24)), (2, (96, 96))):
            Image.new("RGB", size).save(writer, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: kind})
            writer.newFrame()
        data = file.getvalue()
    assert [source_of(f.data).work.recipe.page for f in qwen.ours(as_image(data)).features] == [0, 2]


def test_a_uuid_alone_stands_for_the_file_or_document_that_last_came_with_it(qwen):
    bare, data = {"type": "image_url", "image_url": None, "uuid": "mine"}, document("PDF", *PAGES)
    for sent, reference in ((image(1), [image(1)]), (as_image(data), pages_of(data)), (image(2), [image(2)])):
        qwen.same(sent | {"uuid": "mine"}, bare, reference=reference * 2)
        assert qwen.same(bare, reference=reference).trace.media_files == len(reference)
        qwen.same(bare, reference=reference, skip_mm_cache=True)


def test_a_uuid_alone_counts_against_the_limit_on_pixels(qwen):
    qwen.ours({"type": "file", "file": {"file_data": data_url("a/b", document("PDF", *PAGES))}, "uuid": "paper"})
    bare = {"type": "file", "file": {}, "uuid": "paper"}
    assert qwen.ours(bare, limits={"pixels": 40_000}).trace.media_files == 3
    assert refusal(qwen, bare, bare, limits={"pixels": 40_000})[0] == 413


def encrypted():
    """A PDF whose trailer asks for a password."""
    secret = b"<" + b"41" * 32 + b">"
    entry = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O %s /U %s >> /ID [<00> <00>] /Root" % (secret, secret)
    return document("PDF", (64, 64)).replace(b"/Root", entry)


@pytest.mark.parametrize(
    ("make", "limits", "status", "cause"),
    [
        (encrypted, {}, 400, "encrypted"),
        (lambda: b"%PDF-1.4 and no more", {}, 400, "PDF that is broken"),
        (lambda: document("TIFF", *PAGES)[:40_000], {}, 400, "TIFF that is broken after page"),
        (lambda: document("PDF", *PAGES), {"items": 2}, 413, r"pages is over `limits\.items`"),
        (lambda: document("PDF", *PAGES), {"items": 3}, 413, r"limits\.items"),
        (lambda: document("TIFF", *PAGES), {"pixels": 40_000}, 413, r"limits\.pixels"),
        (lambda: document("PDF", (64, 64)).replace(b"32.0 32.0", b"9000 9000"), {}, 400, "page 1 has 18000x18000"),
    ],
    ids=["encrypted", "broken", "cut", "pages", "items", "pixels", "huge page"],
)
def test_a_document_that_cannot_be_read_whole_is_refused_by_cause(qwen, make, limits, status, cause):
    found, message = refusal(qwen, image(1), as_image(make()), limits=limits)
    assert found == status and re.search(cause, message), message


def test_pages_count_against_the_models_limit_and_a_stored_file_is_refused(paths):
    from vllm.exceptions import VLLMValidationError

    path = paths(checkpoint("qwen_vl"), limit_mm_per_prompt='{"image": 2}')
    with pytest.raises(VLLMValidationError, match="At most 2 image"):
        path.ours(as_image(document("PDF", *PAGES)))
    with pytest.raises(VLLMValidationError, match="file_data"):
        path.ours({"type": "file", "file": {"file_id": "file-1"}})
