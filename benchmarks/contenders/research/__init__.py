"""Each contender's code for the problems of the research suite."""
