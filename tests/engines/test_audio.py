import pytest

from tests.support.checkpoints import checkpoint
from tests.support.media import ask, audio
from tests.support.parity import assert_split, pair
from tests.support.servers import CPU_FLAGS
from tests.support.verify import assert_verified


@pytest.mark.full
def test_audio_takes_the_same_path_as_images(cluster):
    with pair(cluster, checkpoint("qwen_audio"), CPU_FLAGS) as servers:
        assert_split(servers.chat(ask(audio(1), "What is this?"))[1], encoded=1)
        assert_split(servers.chat(ask("And these?", audio(2), audio(1)))[1], encoded=1, reused=1)
        assert assert_verified(servers.split)[0] >= {"audio from an encoder", "audio and hand-off"}
