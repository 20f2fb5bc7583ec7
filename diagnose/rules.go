package diagnose

// Rules holds the tables by which evidence is read. It is safe for concurrent use.
type Rules struct{}

// NewRules returns the built-in rules.
func NewRules() *Rules { return &Rules{} }

// NewWorkTracker returns a tracker that has seen no sample.
func (r *Rules) NewWorkTracker() *WorkTracker { return &WorkTracker{} }
