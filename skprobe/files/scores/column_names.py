"""What the name of a column says: what kind of score it holds, or that it holds no scores at all.

The patterns in capitals match normalised names, which are in lower case and have spaces in place of underscores.
"""

import re

from skprobe.labels.headers import class_names_in

# The predicted class.
PREDICTION = re.compile(
    r"(y ?|\.)?pred(ict(ed|ions?)?|s)?( (labels?|class(es)?|y|id|idx|index|name|category))?|y ?hat|argmax|top ?1( \w+)?"
    r"|(label|class) pred(icted)?"
)
# The index that pandas or R writes. It may have no name at all.
INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|level \d+|#|\.\.\.1|\.row")
# The highest probability of a row.
CONFIDENCE = re.compile(r"conf(idence)?|max prob(ability)?")
# A model's output. Some of these, such as "score", may also be classes.
SCORE = re.compile(
    r".*\b(logits?|log odds|prob[as]?|probability)\b.*|(\w+ )?(scores?|margin)|(y )?pred(iction)?|output|decision.*"
)
# The only logit or probability of a binary classifier.
LONE_LOGIT = re.compile(r"logits?|log odds")
LONE_PROBABILITY = re.compile(r"prob[as]?|probabilit(y|ies)")
# Something that is often recorded beside scores. Most of these may also be classes.
METADATA = re.compile(
    r"((sample|class|row|instance) )?(weights?|wt?|loss(es)?|nll|entropy|uncertainty|variance|std|temperature|threshold"
    r"|latency|duration|time(stamp)?|age|epoch|fold|seed|split|step|batch)"
    r"|(.+ )?(latency|elapsed|runtime)( s| time)?|.+ \(?(ms|secs?|seconds)\)?"
)
# Whether a row belongs to a part of the data.
SUBSET_FLAG = re.compile(r"(is|in) (train(ing)?|test|val(id(ation)?)?|holdout|ood)")

_PROBABILITY_AFFIX = re.compile(r"^(?!log).*prob|^p[\W_\d]", re.IGNORECASE)


def of_other_kind(names: list[str], logits: bool) -> list[str]:
    """Where each class has a column of logits and a column of probabilities, return those that were not asked for."""
    of_logits = [name for name in names if "logit" in name.casefold()]
    of_probabilities = [name for name in names if _PROBABILITY_AFFIX.search(name)]
    if len(of_logits) < 2 or class_names_in(of_logits) != class_names_in(of_probabilities):
        return []
    return of_probabilities if logits else of_logits
