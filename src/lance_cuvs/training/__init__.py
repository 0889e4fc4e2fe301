"""Training algorithms, written once. A backend supplies only the step that touches the rows."""
