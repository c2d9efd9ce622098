"""Renders a Report in each output format. Text from the user's job is escaped in all of them.

    formats                  the way in for files: the renderer for each format
    terminal                 the one-screen and the verbose report, wrapped by `layout`
    markdown, text           the reports for tickets, which `abridge` shortens to fit
    outline                  the order of sections in those two and in the verbose report
    pages                    HTML and SVG, from the Jinja files in templates/
    plots, overlay           what each chart of a run, or of two runs, shows
    links, drawing           the bands of each finding, and the layout of a chart
    relevance                which sections of report.html are open, and which are folded
    diagram                  the layout of the pipeline diagrams
    wording, tables, peaks   the sentences and tables that all formats share
    pprof                    the heap profile, for flame-graph tools
    comparison, scenario     the output of those two commands
    progress                 the progress line while a job runs

The templates call `wording`, `tables`, `peaks`, `relevance` and `comparison`, and use plots,
drawings and diagrams. Search templates/ too before you rename or remove any of those.
"""
