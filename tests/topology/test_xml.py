import re

import pytest

from tests.support.topologies import HWLOC, HWLOC_MATRIX, NCCL, NCCL_MATRIX, load
from topocomm import TopologyError


def uplinks(document):
    return {link["ends"][0]: link for link in document["links"] if link["medium"] in ("pcie", "on_chip")}


def test_an_nccl_dump_keeps_indices_slots_and_affinities():
    document = load(NCCL).to_dict()
    assert document["matrix"] == NCCL_MATRIX
    assert document["gpus"][0] == {"id": 0, "name": "V100", "model": "v100", "bus_id": "0000:13:00.0", "cpus": "0-7"}
    assert document["gpus"][2]["cpus"] == "8-15,32"
    assert (uplinks(document)["gpu0"]["lanes"], uplinks(document)["gpu0"]["origin"]) == (4, "nominal")
    assert uplinks(document)["gpu2"]["origin"] == "assumed"


def test_a_vendors_file_counts_gpus_by_address_and_says_that_it_hides_nvlink():
    document = load(re.sub(r"<gpu.*?(</gpu>|\"70\"/>)", "", NCCL)).to_dict()
    assert [gpu["bus_id"][5:7] for gpu in document["gpus"]] == ["12", "13", "80"]
    assert document["matrix"][0] == ["X", "PIX", "SYS"]
    assert "nvlink" in document["assumptions"]


@pytest.mark.parametrize(("far_class", "end"), [("0x068000", "nvswitch"), ("0x068001", "numa0")])
def test_nccls_lanes_may_lead_to_a_switch_or_a_cpu(far_class, end):
    text = re.sub(
        r'target="\S+" count="2" tclass="\w+"', f'target="fffffff:ffff:ff" count="3" tclass="{far_class}"', NCCL
    )
    links = [link for link in load(text).to_dict()["links"] if link["medium"] == "nvlink"]
    assert [(link["ends"], link["lanes"]) for link in links] == [(["gpu0", end], 3), (["gpu1", end], 3)]


def test_hwloc_gives_switches_lanes_and_no_idle_generation():
    document = load(HWLOC).to_dict()
    assert document["matrix"] == HWLOC_MATRIX
    assert [uplinks(document)[name]["generation"] for name in ("switch0", "gpu0", "gpu1")] == [4, 4, 4]
    assert uplinks(document)["bridge0"]["ends"][1] == "numa2"


@pytest.mark.parametrize("text", [NCCL, HWLOC], ids=["nccl", "hwloc"])
def test_xml_survives_prose_comments_and_other_encodings(text):
    for variant in (f"Here it is <!-- not <system> -->:\n```xml\n{text}```\nThanks & bye", text.encode("utf-16")):
        assert load(variant) == load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NCCL[:300], "Line 5: the XML is cut off"),
        (NCCL.replace("</gpu>", "</cpu>", 1), r"Line 5: the XML is damaged \(mismatched tag\)"),
        (NCCL.replace('count="2"', 'count="two"'), "count='two'"),
        (NCCL.replace('sm="70"', 'gcn="906"'), "AMD"),
        ("<system><cpu><pci busid='0000:00:16.0'/></cpu></system>", "no PCI device as an NVIDIA GPU"),
        ("<graphs version='1'/>", "NCCL_GRAPH_DUMP_FILE"),
        (HWLOC.replace("100000 0 1000000 <", "<"), "NVLinkBandwidth matrix is damaged"),
        (HWLOC.replace("10de", "1002"), "no NVIDIA GPU"),
    ],
)
def test_bad_xml_names_its_cause(text, message):
    with pytest.raises(TopologyError, match=message):
        load(text)
