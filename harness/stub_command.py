"""The `gaitdef` command, with stand-ins for the networks that find people in video. See `harness.scenes`."""

from unittest.mock import patch

from gaitdef.cli.main import main
from gaitdef.model.video.models import VideoModels
from harness.scenes import STUB_NETWORKS

if __name__ == "__main__":
    with patch.object(VideoModels, "load", return_value=STUB_NETWORKS):
        main()
