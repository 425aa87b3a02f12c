import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = "Reserver"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.graphviz", "oslo_config.sphinxext", "from_source"]
autodoc_member_order = "bysource"
graphviz_output_format = "svg"
highlight_language = "text"
html_show_copyright = False
