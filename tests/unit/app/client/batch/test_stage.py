import numpy as np
import pytest

from ray_epd.app import ChatStage, RequestError
from tests.support.stand_in_server import answer_to, error, stand_in
from tests.unit.app.client.batch.desk import image

pytestmark = pytest.mark.ci  # Ray Data is slow to import


@pytest.fixture
def server():
    with stand_in() as server:
        yield server


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "pyarrow"])
def test_a_batch_keeps_its_columns_and_gains_two_of_text(server, batch_format):
    import pyarrow
    from ray.data.block import BlockAccessor

    table = pyarrow.table({"n": [1, 2, 3], "question": ["a", None, "c"]})
    found = ChatStage(server.url, prompt_column="question")(
        BlockAccessor.for_block(table).to_batch_format(batch_format)
    )
    first, second, _ = found.to_pylist()
    assert first == {"n": 1, "question": "a", "answer": answer_to([{"role": "user", "content": "a"}]), "error": None}
    assert second["answer"] is None and "neither text" in second["error"] and server.bodies[0]["priority"] == 10
    assert found.schema.field("error").type == pyarrow.string()


def test_images_may_be_bytes_paths_or_pixels_and_a_bad_one_fails_alone(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(image(1))
    stage = ChatStage(server.url, prompt="What?", image_column="x")
    assert stage({"x": np.zeros((2, 8, 8, 3), np.uint8)})["error"].null_count == 2
    good, missing = stage({"x": [str(path), "nowhere.png"]}).to_pylist()
    same, pages = stage({"x": [image(1), image(1, "TIFF", 2)]}).to_pylist()
    assert good["answer"] == same["answer"] and "nowhere.png" in missing["error"] and pages["answer"]


def test_a_batch_raises_if_no_row_could_succeed(server):
    async def react(_):
        return error(401)

    server.react = react
    with pytest.raises(RequestError, match="API key"):
        ChatStage(server.url, prompt="What?")({"n": [1]})
    with pytest.raises(ValueError, match="no column 'x', only n"):
        ChatStage(server.url, prompt_column="x")({"n": [1]})


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "pyarrow"])
def test_a_row_s_messages_do_not_get_the_fields_of_other_rows(server, batch_format):
    import pyarrow
    from ray.data.block import BlockAccessor

    def image(**fields):
        return {"type": "image_url", "image_url": {"url": "data:,", **fields}}

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chats = [
        [{"role": "user", "content": [image(detail="low")], "name": "ann"}],
        [{"role": "user", "content": [image(), {"type": "text", "text": ""}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": None, "uuid": "known"}]}],
        [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": [], "tool_call_id": "1"}],
    ]
    batch = BlockAccessor.for_block(table := pyarrow.table({"chat": chats})).to_batch_format(batch_format)
    found = ChatStage(server.url, prompt_column="chat", concurrency=1)(batch)
    assert [body["messages"] for body in server.bodies] == chats
    assert found["chat"].to_pylist() == table["chat"].to_pylist()


def test_a_numpy_batch_may_have_lists_of_images_and_pixels_of_several_sizes(server):
    import pyarrow
    from ray.data.block import BlockAccessor

    stage = ChatStage(server.url, prompt="What?", image_column="x")
    lists = pyarrow.table({"x": [[image(1), image(2)], [image(3)]]})
    pixels = BlockAccessor.batch_to_block({"x": [np.zeros((size, 8, 3), np.uint8) for size in (4, 8)]})
    for table in (lists, pixels):
        found = stage(BlockAccessor.for_block(table).to_batch_format("numpy"))
        assert found["error"].null_count == 2 and found["x"].type == table["x"].type


def test_messages_may_be_arrow_s_maps(server):
    import pyarrow

    chats = [[{"role": "user", "content": "a"}]]
    column = pyarrow.array(chats, pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string())))
    ChatStage(server.url, prompt_column="chat")(pyarrow.table({"chat": column}))
    assert [body["messages"] for body in server.bodies] == chats
