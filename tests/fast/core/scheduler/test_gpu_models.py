import pytest

from tests.fast.core.scheduler.site import Site
from xce.core.scheduler.resources.gpus import model_matches


@pytest.mark.parametrize(
    ("models", "yes", "no"),
    [
        (
            ("Tesla V100-SXM2-32GB", "TeslaV100_SXM2_32GB"),
            "TeslaV100_SXM2_32GB TeslaV100 V100 v100 Tesla V100_32GB V100-SXM2",
            "V10 100 V100S TeslaV100_PCIE_32GB V100_2GB",
        ),
        (("NVIDIA A100-SXM4-80GB", "NVIDIAA100_SXM4_80GB"), "NVIDIAA100_SXM4_80GB NVIDIAA100 A100", "NVIDIAA10 A10"),
        (("NVIDIA A100 80GB PCIe", "NVIDIAA10080GBPCIe"), "NVIDIAA10080GBPCIe A100 A100_80GB", "A1008 A100_40GB"),
        (("NVIDIA RTX A4000", "NVIDIARTXA4000"), "A4000 RTXA4000 NVIDIARTXA4000", "A40 A400 NVIDIAA40"),
        (("NVIDIA GeForce RTX 2080 Ti", "NVIDIAGeForceRTX2080Ti"), "RTX2080Ti GeForceRTX2080Ti 2080", "RTX208"),
        (("NVIDIA L40S",), "L40S NVIDIAL40S", "L4 L40"),
        (("A10",), "A10 NVIDIAA10", "A100 NVIDIA"),
        (("",), "", "A10"),
    ],
)
def test_a_model_matches_by_whole_words(models, yes, no):
    for model in models:
        assert [name for name in (yes + " " + no).split() if model_matches(name, model)] == yes.split()


@pytest.mark.parametrize("form", ["-gpu num=1:gmodel={}", "-R 'rusage[ngpus_physical=1:gmodel={}]'"])
def test_a_job_gets_only_the_model_that_it_names(form):
    cards = '{ model = "NVIDIA A100", mem = "40G" }, { model = "Tesla V100-PCIE-16GB", mem = "16160M" }'
    site = Site(f"[hosts.h1]\nslots = 8\ngpus = [{cards}]")
    assert site.state(site.start(form.format("NVIDIAA10"))) == "PEND"
    assert site.state(site.start(form.format("V100-32G"))) == "PEND"
    assert site.buckets(site.start(form.format("TeslaV100-16G")))[0].gpus == ("1",)
