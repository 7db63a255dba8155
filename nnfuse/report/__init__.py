"""Tables, figures and the HTML report. Matplotlib and Jinja are imported only when figures or HTML are requested."""
