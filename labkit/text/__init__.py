"""Tables and listings as text, Markdown and HTML, in which a user's text stays text."""
