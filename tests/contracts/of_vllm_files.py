"""vLLM's processor takes blank items and cached outlines, and its video loader can be stopped before it decodes."""

import pytest

from ray_epd.app.proxy.media.file_item import source_of
from tests.support.files import file_path
from tests.support.media import as_image, as_video, document, film, image, pages_of


@pytest.fixture(scope="module")
def path(built):
    with file_path(built) as path:
        yield path


def test_an_image_and_a_document_stay_files_and_give_plain_vllms_pixels(path):
    pdf = document("PDF", (64, 64), (96, 64))
    assert path.same(image(1), as_image(pdf), reference=[image(1), *pages_of(pdf)]).trace.media_files == 3


def test_a_videos_segments_are_decoded_by_themselves(path):
    options = {"media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": 80}}}
    segments = path.same(as_video(film(90)), **options).cut
    assert len(segments) == 2 and all(source_of(segment.data).work.segment for segment in segments)


def test_a_route_that_returns_pixels_gets_them(api):
    """We tell those routes by `skip_mm_cache`."""
    from unittest.mock import patch

    from tests.support.media import ask

    process = api.renderer._process_multimodal_async
    for route in ("/tokenize", "/v1/chat/completions/render"):
        with patch.object(api.renderer, "_process_multimodal_async", side_effect=process) as processed:
            api.post(route, messages=ask(image(2))).raise_for_status()
        assert processed.call_args.kwargs["skip_mm_cache"]
