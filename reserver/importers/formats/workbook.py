"""Finds the table in an Excel workbook."""

import io
import itertools
import warnings
import zipfile
from typing import Any

from reserver.errors import BadInput
from reserver.importers.formats.tables import IsHeader, Table, from_cells
from reserver.importers.formats.text import prefix_errors
from reserver.model.validation import quoted, storable

_XLSX, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
SIGNATURES = (_XLSX, _XLS)
_MAX_UNZIPPED_BYTES, _MAX_ROWS, _MAX_COLUMNS = 512 * 2**20, 2**20, 256
_RVTOOLS_SHEETS = ("vhost", "tabvhost")


def read(data: bytes, *header_tests: IsHeader) -> tuple[str, Table]:
    """Return the name and table of RVTools' host sheet, or else of the one sheet with a header.

    Each test of a header is tried only if those before it find none.
    """
    if data.startswith(_XLS):
        raise BadInput("is an .xls workbook, or has a password; save it as a plain .xlsx")
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            sheets = _open(io.BytesIO(data)).worksheets
            visible = [each for each in sheets if each.sheet_state == "visible"]
            wanted = [each for each in visible if each.title.lower() in _RVTOOLS_SHEETS] or visible
            found: dict[str, Table] = {}
            for test in header_tests:
                found = found or {s.title: table for s in wanted if (table := _table(s, test))}
    except BadInput:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part causes.
        raise BadInput(f"is not a readable .xlsx workbook: {storable(str(error), 100)}") from None
    if not found:
        raise BadInput("no sheet has a header row, such as: Host, vCPUs, Memory GiB")
    if len(found) > 1:
        both = " and ".join(map(quoted, list(found)[:2]))
        raise BadInput(f"the sheets {both} could both be read; hide all but one")
    name, table = found.popitem()
    if len(sheets) > 1:
        table.notes.append(f"Ignored every sheet but {quoted(name)} ({len(sheets) - 1} more).")
    return name, table


def _open(file: io.BytesIO) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise BadInput("reading a workbook needs: pip install 'reserver[excel]'") from None
    # zipfile never gives more of a member than its declared size.
    if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > _MAX_UNZIPPED_BYTES:
        raise BadInput(f"unzips to more than the limit of {_MAX_UNZIPPED_BYTES // 2**20} MiB")
    return openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _table(sheet: Any, is_header: IsHeader) -> Table | None:
    sheet.reset_dimensions()  # Some programs declare a size that leaves rows out.
    rows = itertools.islice(sheet.iter_rows(max_col=_MAX_COLUMNS, values_only=True), _MAX_ROWS)
    filled = ((n, cells) for n, cells in enumerate(rows, 1) if cells.count(None) < len(cells))
    with prefix_errors(f"sheet {quoted(sheet.title)}"):
        return from_cells(filled, is_header)
