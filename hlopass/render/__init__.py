"""A module, a report, an estimate or a plan, as text or as a page.

It is not part of the public API.
"""

from hlopass.render._estimates import estimate_text as estimate_text
from hlopass.render._fits import fit_text as fit_text
from hlopass.render._html import write_page as write_page
from hlopass.render._html import write_plan as write_plan
from hlopass.render._plans import plan_text as plan_text
from hlopass.render._profiles import profile_text as profile_text
from hlopass.render._reports import report_text as report_text
from hlopass.render._summary import summarize as summarize
from hlopass.render._summary import summary_text as summary_text
