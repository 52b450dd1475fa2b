"""Machines in every format, written for these tests."""

import json
import tempfile
from itertools import combinations
from pathlib import Path

from hypothesis import strategies as st

from topocomm import Topology
from topocomm.topology.assumptions import Hints, complete
from topocomm.topology.builder import LayoutBuilder
from topocomm.topology.layout import Gpu

SMI = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV12\tPHB\tSYS\tPIX\t0-7,16-23\t0\t\tN/A
GPU1\tNV12\t X \tPHB\tSYS\tPIX\t0-7,16-23\t0\t\tN/A
GPU2\tPHB\tPHB\t X \tNV1\tPHB\t0-7,16-23\t0\t\tN/A
GPU3\tSYS\tSYS\tNV1\t X \tSYS\t8-15,24-31\t1\t\tN/A
NIC0\tPIX\tPIX\tPHB\tSYS\t X \t\t\t

Legend:

  X    = Self
  SYS  = Between sockets
  NV#  = That many NVLinks
"""
SMI_MATRIX = [
    ["X", "NV12", "PHB", "SYS"],
    ["NV12", "X", "PHB", "SYS"],
    ["PHB", "PHB", "X", "NV1"],
    ["SYS", "SYS", "NV1", "X"],
]

NCCL = """\
<system version="1">
  <cpu numaid="0" affinity="0000,000000ff">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="8.0 GT/s PCIe" link_width="16">
      <pci busid="0000:12:00.0" class="0x030200" vendor="0x10de" device="0x1db5" link_speed="8 GT/s" link_width="16">
        <gpu dev="1" sm="70"><nvlink target="0000:13:00.0" count="2" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x030200" vendor="0x10de" device="0x1db5" link_speed="8 GT/s" link_width="4">
        <gpu dev="0" sm="70"><nvlink target="0000:12:00.0" count="2" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:14:00.0" class="0x020700" vendor="0x15b3"><nic/></pci>
    </pci>
    <pci busid="0000:02:00.0" class="0x030000" vendor="0x1a03"/>
  </cpu>
  <cpu numaid="1" affinity="0001,0000ff00">
    <pci busid="0000:80:00.0" class="0x030200" link_speed="Unknown" link_width="0"><gpu dev="2" sm="70"/></pci>
  </cpu>
</system>
"""
NCCL_MATRIX = [["X", "NV2", "SYS"], ["NV2", "X", "SYS"], ["SYS", "SYS", "X"]]


def _hwloc_gpu(index, speed):
    return f"""<object type="Bridge" bridge_type="1-1"><object type="PCIDev" gp_index="{10 + index}"
      pci_busid="0000:0{index + 3}:00.0" pci_type="0302 [10de:20b0] [10de:0000] a1" pci_link_speed="{speed}">
      <object type="OSDev" gp_index="{20 + index}" name="nvml{index}">
        <info name="GPUModel" value="NVIDIA A100-SXM4-40GB"/></object></object></object>"""


HWLOC = f"""\
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" nodeset="0x00000004" gp_index="1">
    <object type="Package" nodeset="0x00000004" gp_index="2">
      <object type="NUMANode" os_index="2" nodeset="0x00000004" gp_index="3"/>
      <object type="Bridge" bridge_type="0-1"><object type="Bridge" bridge_type="1-1">
        <object type="Bridge" bridge_type="1-1" pci_busid="0000:01:00.0" pci_link_speed="31.507692">
          {_hwloc_gpu(0, 31.507692)}{_hwloc_gpu(1, 4.0)}
        </object></object>
        {_hwloc_gpu(2, 31.507692)}
      </object>
    </object>
  </object>
  <distances2 type="OSDev" nbobjs="3" name="NVLinkBandwidth" indexing="gp">
    <indexes>20 21 22 </indexes>
    <u64values>1000000 0 100000 0 1000000 0 </u64values>
    <u64values>100000 0 1000000 </u64values>
  </distances2>
</topology>
"""
HWLOC_MATRIX = [["X", "PIX", "NV4"], ["PIX", "X", "PHB"], ["NV4", "PHB", "X"]]


def matrix(rows, numa_nodes=()):
    """What `nvidia-smi topo -m` prints for these rows of labels. With NUMA nodes it has the affinities too."""
    header = "".join(f"\tGPU{gpu}" for gpu in range(len(rows[0].split())))
    lines = ["\t".join([f"GPU{gpu}", *row.split()]) for gpu, row in enumerate(rows)]
    if numa_nodes:
        header += "\tCPU Affinity\tNUMA Affinity"
        lines = [f"{line}\t{8 * node}-{8 * node + 7}\t{node}" for line, node in zip(lines, numa_nodes, strict=True)]
    return "\n".join([header, *lines]) + "\n"


def load(content, **hints):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "t")).write_bytes(content.encode() if isinstance(content, str) else content)
        return Topology.load(path, **hints)


def with_lanes(preset, lanes):
    """A preset in which the NVLinks with these ends have other numbers of lanes."""
    document = Topology.load(preset).to_dict()
    for link in document["links"]:
        if tuple(link["ends"]) in lanes:
            link["lanes"] = lanes[tuple(link["ends"])]
    return load(json.dumps(document))


@st.composite
def machines(draw):
    builder, count = LayoutBuilder(draw(st.text(min_size=1, max_size=8))), draw(st.integers(1, 7))
    slots = st.tuples(st.sampled_from([None, 3, 5]), st.sampled_from([None, 4, 16]))
    above = []
    for gpu in range(count):
        move = draw(st.sampled_from(["bridge", "switch", "stay"])) if above else "bridge"
        if move == "bridge":
            above.append(builder.host_bridge(builder.numa_node(draw(st.integers(0, 3)))))
        elif move == "switch":
            above.append(builder.pcie_switch(draw(st.sampled_from(above)), *draw(slots)))
        name = draw(st.sampled_from([None, "Tesla V100", "NVIDIA GeForce RTX 4090"]) | st.text(max_size=5))
        builder.gpu(Gpu(gpu, name), draw(st.sampled_from(above[-2:])), *draw(slots))
    if draw(st.booleans()):
        for gpu in range(count):
            builder.nvswitch_port(gpu, draw(st.sampled_from([12, 12, 11])))
    else:
        for two in combinations(range(count), 2):
            if lanes := draw(st.sampled_from([0, 0, 1, 2])):
                builder.nvlink(*two, lanes, draw(st.sampled_from([None, 25.781])))
    if draw(st.booleans()):
        builder.cpu_c2c(0)
    builder.peer_access = {two: draw(st.booleans()) for two in combinations(range(count), 2) if draw(st.booleans())}
    machine = Topology(complete(builder.build(), Hints()))
    return machine.select(draw(st.permutations(range(count)))[: draw(st.integers(1, count))])
