"""A pipeline on a web server."""

from tests.io.test_pipelines import HALF, paths_in, pipeline, put


def test_a_pipeline_is_fetched_whole_but_for_the_other_variant(serve, run_cli, tmp_path):
    wanted = paths_in(pipe := pipeline(tmp_path / "p"))
    put(pipe, {"text_encoder/model.fp16.safetensors": HALF})
    server = serve(tmp_path)
    run_cli("convert", f"{server.url}/p/", "out/", "--variant", "fp16")
    assert paths_in(tmp_path / "out") == wanted
    assert "text_encoder/model.safetensors" not in str(server.seen)
    run_cli("diff", "out", "p", "--variant", "fp16")
