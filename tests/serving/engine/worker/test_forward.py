"""What a GPU's step does that a CPU's does not, run on the CPU."""

import pytest

from meshserve.kernels_pallas.tuning_table import CardTuning
from meshserve.serving.engine.worker import forward
from meshserve.serving.engine.worker.lowering import gpu_options, unless_set
from tests.references.compare import assert_matches, reference_cases, run_cases


def test_padding_tokens_change_no_answer(open_llm, monkeypatch):
    monkeypatch.setattr(forward, "_spare_tokens", lambda *_: 3)
    cases = reference_cases("llama3")[:2]
    with open_llm(max_num_seqs=1) as llm:
        assert_matches(run_cases(llm, cases, prompt_logprobs=0), cases)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_users_xla_flags_stand(monkeypatch, tmp_path, in_a_file):
    flags = "--xla_gpu_enable_triton_gemm=true --xla_gpu_enable_command_buffer_telemetry"
    (tmp_path / "flags").write_text(flags)
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_a_file else flags)
    options = gpu_options(CardTuning(collectives_in_graphs=True))
    assert options.keys() - unless_set(options).keys() == {"xla_gpu_enable_triton_gemm"}
    assert "xla_gpu_enable_command_buffer" in options
