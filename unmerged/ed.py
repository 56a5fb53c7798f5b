import pathlib
def sub(p,*pairs):
    p=pathlib.Path(p); t=p.read_text()
    for a,b in pairs:
        if a not in t: print("MISSING",p,repr(a[:90]))
        t=t.replace(a,b)
    p.write_text(t)
def cut(p,a,b,new=""):
    p=pathlib.Path(p); t=p.read_text()
    try: i=t.index(a); j=t.index(b,i) if b else len(t)
    except ValueError: print("MISSING CUT",p,repr(a),repr(b)); return
    p.write_text(t[:i]+new+t[j:])
