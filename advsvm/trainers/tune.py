import os

TUNE = dict(T0=0.4, Tr=0.6, E0=0.003, Er=0.55, Tmin=1e-4, Emin=1e-9, settled=0.04, acc=1e-5, faint=1e-4, PT=0.03, PE=0.0003, least=1e-4, blur=1.0, down=0.5, fore=5, bblur=1.0, bsharp=0.1, pacc=0.1, SOFT=1000, EACH=30)
TUNE.update(eval("dict(%s)" % os.environ.get("TUNE", "")), v=os.environ.get("V"))
