import torch

from ray_epd.actors.media import buffers


def handed_over(spare, **pixels):
    buffer = spare.take()
    return buffer, spare.tensors(buffer, buffers.write(pixels, buffer.file.path))


def test_a_buffer_is_reused_only_when_no_view_of_its_pixels_is_left():
    spare, first = buffers.PixelBuffers(2), torch.rand(3, 5).bfloat16()
    buffer, tensors = handed_over(spare, pixels=first, mask=torch.ones(7, dtype=torch.int64))
    sent = tensors["pixels"][1:].view(torch.uint8).numpy().data  # as vLLM's encoder holds it
    del tensors
    assert handed_over(spare, pixels=torch.zeros(99))[0] is not buffer
    assert bytes(sent) == first[1:].view(torch.uint8).numpy().tobytes()
    del sent
    for size in (1000, 10):
        again, tensors = handed_over(spare, pixels=(pixels := torch.rand(size, 9).T))
        assert again is buffer and torch.equal(tensors.pop("pixels"), pixels)
