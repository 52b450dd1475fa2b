"""Reads the output of `nvidia-smi topo -m`, with what else has been pasted beside it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from topocomm.errors import TopologyError
from topocomm.text import counted, plural
from topocomm.topology.builder import LayoutBuilder, check_gpu_count
from topocomm.topology.labels import ContradictionError, Distance, Evidence, add_gpus, distance_of, lanes_of
from topocomm.topology.layout import Connection, Gpu, Layout, Medium, Pair, gpu_node, pair
from topocomm.topology.readers import smi_names, smi_peer_access, smi_remarks, smi_slots
from topocomm.topology.readers.smi_cpu_links import Affinity, add_cpu_links
from topocomm.topology.readers.smi_text import MatrixRow, Paste, scan

_CPU_LIST = re.compile(r"N/A|\d{1,4}(?:-\d{1,4})?(?:,\d{1,4}(?:-\d{1,4})?)*", re.ASCII)
_NEXT_ROW = re.compile(r"\A.*\n\W*GPU(\d{1,4})(?![\w:])", re.ASCII)
_OTHER_OUTPUT = {
    r"Link \d+:": "It looks like `nvidia-smi nvlink`, which does not say where links lead.",
    r"pcie\.link": "Put the query of the slots in the same file as the matrix.",
}
_PLAIN_TEXT = "It must be plain text, and not a picture, a PDF, an office document or an archive."
_WHOLE = "Paste the whole output of `nvidia-smi topo -m`."


def read(text: str, name: str) -> Layout:
    paste = scan(text)
    rows = _whole_matrix(paste)
    ports = _switch_ports(rows)
    labels = _labels(rows, ports)
    affinities = {row.gpu: _affinity(paste, row) for row in rows}
    slots = smi_slots.read(paste.text, sorted(affinities))
    named = smi_names.read(paste.text, slots.names or smi_names.in_order(paste.text, sorted(affinities)))
    gpus = [
        Gpu(gpu, named.names.get(gpu), bus_id=named.bus_ids.get(gpu), cpus=affinities[gpu].cpus)
        for gpu in sorted(affinities)
    ]
    evidence = Evidence(
        [gpu.id for gpu in gpus],
        suggested=_distances_by_way_of_nics(rows),
        numa_nodes={gpu: each.numa_node for gpu, each in affinities.items() if each.numa_node is not None},
        cpus={gpu.id: gpu.cpus for gpu in gpus if gpu.cpus},
    )
    builder = LayoutBuilder(name)
    builder.warnings += named.warnings + slots.warnings
    if absent := sorted(named.names.keys() - affinities.keys()):
        mismatch = f"The paste names {plural('GPU', absent)}, for which the matrix has no row"
        if not (paste.goes_on or "affinity" in paste.header.lower() or any(gpu.cpus for gpu in gpus)):
            raise TopologyError(f"{mismatch}: it is cut off. {_WHOLE}")
        builder.warnings.append(f"{mismatch}.")
    try:
        add_gpus(builder, gpus, labels, evidence, ports)
    except ContradictionError as error:
        raise TopologyError(f"Line {paste.links[error.gpus[0]].line}: {error}") from None
    add_cpu_links(builder, labels, affinities)
    builder.peer_access, warnings = smi_peer_access.read(paste, [row.gpu for row in rows])
    found = {
        "gpu_model": named.names or named.warnings,
        "pcie_width": any(each.lanes for each in slots.ports.values()) or slots.warnings,
        "pcie_generation": any(each.generation for each in slots.ports.values()) or slots.warnings,
        "peer_access": builder.peer_access,
    }
    builder.warnings += [*warnings, *smi_remarks.unread(paste.text, {each for each in found if found[each]})]
    if not any(map(lanes_of, labels.values())) and smi_remarks.hides_nvlink(paste.text):
        builder.assumptions["nvlink"] = (
            "No NVLink, which `nvidia-smi topo -mp` never shows. Paste `nvidia-smi topo -m`."
        )
    return _with_rates(builder.build(), slots, smi_remarks.lane_gb_per_s(paste.text))


def _with_rates(layout: Layout, slots: smi_slots.Slots, lane_gb_per_s: float | None) -> Layout:
    ports = {gpu_node(gpu): port for gpu, port in slots.ports.items()}

    def stated(link: Connection) -> Connection:
        if link.medium is Medium.PCIE and (port := ports.get(link.ends[0])):
            return replace(link, generation=port.generation, lanes=port.lanes)
        return replace(link, lane_gb_per_s=lane_gb_per_s) if link.medium is Medium.NVLINK else link

    return replace(layout, connections=tuple(map(stated, layout.connections)))


def _whole_matrix(paste: Paste) -> list[MatrixRow]:
    """The rows in the order of their columns."""
    if not paste.links and paste.statuses:
        raise TopologyError(
            f"Line {paste.statuses[0].line} is from `nvidia-smi topo -p2p`, which shows peer access but no links. "
            "Run `nvidia-smi topo -m` instead."
        )
    if not paste.links:
        hint = next((text for sign, text in _OTHER_OUTPUT.items() if re.search(sign, paste.text[:10_000])), _PLAIN_TEXT)
        raise TopologyError(
            f"It holds no matrix from `nvidia-smi topo -m`, no NCCL or hwloc XML, and no topocomm JSON. {hint}"
        )
    rows = sorted(paste.links.values(), key=lambda row: row.cells.index("X"))
    listed, last = paste.header_gpus, max(rows, key=lambda row: row.start)
    check_gpu_count(len(set(listed)))
    if missing := [gpu for gpu in listed if gpu not in paste.links]:
        above = max((row for row in rows if row.gpu < missing[0]), key=lambda row: row.gpu, default=None)
        where = f"after line {above.line}" if above else f"before line {rows[0].line}"
        raise TopologyError(f"The row of GPU{missing[0]} is missing or damaged, {where}. {_WHOLE}")
    for column, row in enumerate(rows):
        if row.cells.count("X") > 1 or row.cells.index("X") != column:
            raise TopologyError(
                f"Line {row.line}: GPU{row.gpu} needs one X, in column {column + 1}. A label or a row is missing, or "
                f"the matrix is cut off. {_WHOLE}"
            )
        if len(row.cells) < len(rows):
            following = paste.after(row).split()[:1] if paste.after(row).partition("\n")[0].strip() else []
            cause = f"{following[0][:20]!r} is not a label" if following else "it is cut off"
            raise TopologyError(
                f"Line {row.line}: GPU{row.gpu} has {counted(len(row.cells), 'label')} for {len(rows)} GPUs: {cause}."
            )
    # Prose may put one label after a GPU's name, so one alone counts only right below a lone X.
    cut = [row.gpu for row in paste.fragments if len(row.cells) > 1]
    cut += map(int, _NEXT_ROW.findall(paste.after(last)) if len(rows) == 1 else ())
    if gpu := next((f"GPU{gpu}" for gpu in cut if gpu not in paste.links), None):
        raise TopologyError(
            f"The right side of the matrix is cut off: after line {last.line}, the row of {gpu} has no X. {_WHOLE}"
        )
    # With no header, further columns are either NICs or GPUs whose rows were cut off.
    further = [cell for row in rows for cell in row.cells[len(rows) :]]
    names_nics = listed or re.search(r"NIC\d|mlx|Affinity", paste.header, re.IGNORECASE)
    if any(map(lanes_of, further)) or (further and not names_nics and not paste.goes_on):
        raise TopologyError(
            f"The matrix is cut off after line {last.line}: it has more columns than its "
            f"{counted(len(rows), 'row')}. {_WHOLE}"
        )
    return rows


def _switch_ports(rows: Sequence[MatrixRow]) -> dict[int, int]:
    """Each GPU's lanes to an NVSwitch, if the rows differ and each shows its own GPU's count for every peer."""
    cells = {row.gpu: {cell for cell in row.cells[: len(rows)] if cell.startswith("NV")} for row in rows}
    columns = [column for column, row in enumerate(rows) if cells[row.gpu]]
    own = {rows[at].gpu: {rows[at].cells[column] for column in columns if column != at} for at in columns}
    labels = sorted(set[str]().union(*own.values()))
    if len(labels) < 2 or any(len(each) != 1 or each != cells[gpu] for gpu, each in own.items()):
        return {}
    # The last label of a row may have lost a digit.
    if len(own) == 2 and labels[1].startswith(labels[0]):
        return {}
    return {gpu: lanes_of(label) for gpu, (label,) in own.items()}


def _labels(rows: Sequence[MatrixRow], ports: Mapping[int, int]) -> dict[Pair, str]:
    labels = {}
    for (column, one), (other_column, other) in combinations(enumerate(rows), 2):
        label, mirrored = one.cells[other_column], other.cells[column]
        if one.gpu in ports and other.gpu in ports:
            label = min(label, mirrored, key=lanes_of)
        elif label != mirrored:
            raise TopologyError(
                f"Line {one.line} joins GPU{one.gpu} and GPU{other.gpu} by {label}, but line {other.line} by "
                f"{mirrored}. The matrix must be symmetric."
            )
        if label.startswith("NV") and not lanes_of(label):
            raise TopologyError(f"Line {one.line}: {label} is not a label. Write SYS or another PCIe label.")
        labels[pair(one.gpu, other.gpu)] = label
    return labels


def _affinity(paste: Paste, row: MatrixRow) -> Affinity:
    leading = re.search(r"Affinity.*GPU ?\d.*\n", paste.header, re.IGNORECASE) is not None
    text = paste.before(row).rpartition("\n")[2] if leading else paste.after(row).partition("\n")[0]
    words = [word.strip(",") for word in re.split(r"[\s|;\"`]+", text.replace("–", "-"))]  # noqa: RUF001
    values = [word for word in words if _CPU_LIST.fullmatch(word)]
    # A container may leave the CPUs blank.
    if values and values[0].isdecimal() and values[1:] in ([], ["N/A"]):
        values.insert(0, "N/A")
    cpus, nodes, own_node = [*values, "N/A", "N/A", "N/A"][:3]
    # A coherent GPU lists the nodes of GPU memory after its CPU's.
    node = re.split("[,-]", nodes)[0] if own_node.isdecimal() else nodes
    numa_node, own = (int(each) if each.isdecimal() else None for each in (node, own_node))
    return Affinity(None if cpus == "N/A" else cpus, numa_node, own)


def _distances_by_way_of_nics(rows: Sequence[MatrixRow]) -> dict[Pair, Distance]:
    """Each pair's likely distance: two GPUs are no further apart than the further of them is from any NIC."""
    to_nics = {row.gpu: [distance_of(cell) for cell in row.cells[len(rows) :]] for row in rows}
    if len({len(distances) for distances in to_nics.values()}) > 1 or not to_nics[rows[0].gpu]:
        return {}
    # A NIC that is far from both says nothing about them.
    return {
        pair(one, other): min(Distance.NODE, *map(max, to_nics[one], to_nics[other]))
        for one, other in combinations(to_nics, 2)
    }
