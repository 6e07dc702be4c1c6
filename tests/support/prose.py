"""Ordinary English for measuring language models. A model wrote it for this project."""

ESSAY = """\
The town grew up around a ford, as many towns did, and for three hundred years nobody thought a \
bridge was worth the money. In summer the river was so low that children could wade across it with \
their shoes in their hands. In winter it rose without warning, and farmers on the far bank might \
wait a week to bring their animals to market. It was only after a doctor was drowned on his way to \
a patient that the council agreed to build one, and even then the argument over who should pay for \
it lasted longer than the work itself.

The engineer they hired was young and had never built anything larger than a mill. He spent his \
first month walking along the bank, asking old people how high the water had come in the worst \
year they could remember. Then he added four feet to the highest answer. The council thought this \
wasteful and said so in writing, but the bridge is still standing, and the two that were built \
further downstream in the same decade are not.

Most of what we know about the work comes from the letters he sent to his sister. He complained \
about the food, the rain and the quality of the local stone. He also described, with more patience \
than she can have wanted, how the men drove wooden piles into the river bed, pumped out the water \
between them, and laid the foundations on dry gravel while the current ran past above their heads.

Bread is made from flour, water, salt and yeast, and almost everything that distinguishes one loaf \
from another is a matter of time and temperature. A dough that rises quickly in a warm kitchen \
will be soft and rather bland. The same dough left overnight in a cold room develops a deeper \
flavour, because the yeast slows down while other changes carry on. Beginners tend to add too much \
flour, since wet dough sticks to the fingers and looks like a mistake. It is better to wait for \
twenty minutes and try again.

When Maria came home that evening, the door was open and the radio was playing. She stood in the \
hall for a moment with her keys in her hand. "Is anyone there?" she called. Her brother put his \
head out of the kitchen and asked where she kept the coffee, as though he had been away for an \
afternoon instead of six years. She had often planned what she would say to him. In the end she \
took off her coat, opened the cupboard above the sink, and handed him the jar.

Birds that migrate at night appear to use several sources of information at once. They can judge \
direction from the setting sun, from the way the stars turn around the pole, and from the magnetic \
field of the earth. Young birds making their first journey seem to know only which way to fly and \
for how long, so that a storm can leave them hundreds of miles from where they ought to be. Adults \
who are moved the same distance usually correct their course within a few days, which suggests \
that they have learned something like a map.

The committee met again on Thursday to consider the cost of repairing the library roof. Several \
members felt that the building should be sold and the books moved to the new school, where there \
is room to spare. Others pointed out that the school is closed in the evenings and at weekends, \
when most people want to use it. No decision was reached, and the treasurer was asked to obtain \
two more estimates before the end of the month.

Learning a language as an adult is mostly an exercise in being wrong in public. You can study the \
grammar alone, and it helps, but sooner or later you have to ask a stranger for directions and \
then fail to understand the answer. The people who make the fastest progress are not always the \
cleverest. They are the ones who do not mind looking foolish, and who go back to the same shop the \
next morning to try the same sentence again.
"""
