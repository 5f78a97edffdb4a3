"""Project the direction of French out of a chat model, and its French answers turn to English."""

import hookpatch as hp

model = hp.wrap("HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTIONS = {
    "Where is the nearest station?": "Où est la gare la plus proche ?",
    "Tell me a story about a dog.": "Raconte-moi une histoire sur un chien.",
    "Why is the sky blue?": "Pourquoi le ciel est-il bleu ?",
    "What should I eat tonight?": "Qu'est-ce que je devrais manger ce soir ?",
    "Describe a day at the beach.": "Décris une journée à la plage.",
    "How do I learn to swim?": "Comment puis-je apprendre à nager ?",
    "Who wrote this book?": "Qui a écrit ce livre ?",
    "Explain how a bicycle works.": "Explique comment fonctionne un vélo.",
}
UNSEEN = [
    "Quelle est la plus grande ville du monde ?",
    "Pourquoi les feuilles sont-elles vertes ?",
    "Quel est le plus long fleuve de France ?",
    "Pourquoi est-il important de dormir ?",
    "Quels sont les avantages du sport ?",
    "Comment est la vie dans une grande ville ?",
]


def chats(questions):
    return [[{"role": "user", "content": question}] for question in questions]


def french_share(questions):
    """Print the answers, and return the share of their commonest words that are French."""
    answers = model.generate(chats(questions), max_new_tokens=25)
    print(*map(repr, answers), sep="\n", end="\n\n")
    words = " ".join(answers).lower().split()
    french = sum(
        word in {"le", "la", "les", "de", "est", "un", "une", "et", "que"} for word in words
    )
    english = sum(word in {"the", "of", "is", "an", "and", "that", "to", "in"} for word in words)
    return french / (french + english)


last = hp.Site("resid_post", 24, pos=-1)
english, french = (
    hp.capture(model, chats(side), last).mean(last) for side in (QUESTIONS, QUESTIONS.values())
)
before = french_share(UNSEEN)
with hp.HookManager(model) as hooks:
    hooks.patch(hp.Site("resid_post", basis=hp.Directions(french - english)), 0)
    after = french_share(UNSEEN)
print(f"French words: {before:.0%} before, and {after:.0%} after.")
assert before > 0.9 and after < 0.5
