"""A module or a compile report, summarized as text or as a page.

It is not part of the public API.
"""

from hlopass.inspection._html import write_page as write_page
from hlopass.inspection._summary import summarize as summarize
from hlopass.inspection._text import estimate_text as estimate_text
from hlopass.inspection._text import plan_text as plan_text
from hlopass.inspection._text import report_text as report_text
from hlopass.inspection._text import summary_text as summary_text
